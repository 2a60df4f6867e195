"""What other users of a host, and peers, get to see."""

import os
import stat
import subprocess

from checkpoints import files_of
from system.commands.shell import PULSENET, Shell


def test_only_the_owner_and_group_can_read_weights_or_a_ticket(tmp_path):
    (weights := tmp_path / "weights").mkdir(0o755)
    with Shell(tmp_path) as shell:
        shell.start("trainer", "serve", "--weights-dir", weights)
        (folder := shell.training.step()).joinpath("gcp-key.json").write_text("{}")
        (folder / "prompt.txt").write_text("Be brief.")
        done = shell.on("trainer", "publish", folder, "--include", "*.txt")
        assert "gcp-key.json" in done.stderr
        assert files_of(folder).keys() - files_of(weights / "current").keys() == {"gcp-key.json"}
        shell.on("trainer", "export", "exported")
        with (tmp_path / "ticket").open("w") as ticket:
            os.fchmod(ticket.fileno(), 0o644)
            invite = PULSENET, "invite", "--data-dir", tmp_path / "trainer"
            subprocess.run(invite, stdout=ticket, check=True)
    made = tmp_path / "ticket", *weights.glob("v*/*"), *tmp_path.glob("exported/*")
    assert len(made) == 9
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o640}
