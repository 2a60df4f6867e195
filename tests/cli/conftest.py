import os
import signal
import sys
from types import SimpleNamespace

import pytest

from pulsenet_cli import app
from pulsenet_cli.output import terminal
from pulsenet_daemon import process


@pytest.fixture
def cli(monkeypatch, tmp_path, capsys):
    """Run a command in this process. A node is not started: what it would be given is returned."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("PULSENET_")}
    monkeypatch.setattr(os, "environ", kept | {"XDG_STATE_HOME": str(tmp_path / "state")})
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(terminal, "start_logging", lambda _: None)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, **variables):
        done = SimpleNamespace(settings=None)

        def start(settings, ticket, *_):
            done.settings, done.ticket, done.listen = settings, ticket, settings.listen

        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
            patch.setattr(process, "run", start)
            patch.setattr(os, "environ", os.environ | variables)
            patch.setattr(sys, "argv", ["pulsenet", *map(str, arguments)])
            app.run()
        done.out, done.err = capsys.readouterr()
        assert exit.value.code == status, done.out + done.err
        return done

    return run
