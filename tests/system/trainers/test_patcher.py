"""The plug-in has all of a step on the device, which is simulated, before the pause."""

import numpy as np
import torch
from safetensors.torch import save_file

from pulsenet._format.delta import MAGIC, Delta
from pulsenet._format.hashing import digest
from pulsenet._torch import patcher
from pulsenet._torch.placement import Placement
from system.trainers.device import Bus, OnDevice, crossing


def test_nothing_crosses_in_the_pause_and_fused_tensors_share_each_wait(tmp_path, monkeypatch):
    held, names = torch.zeros(100, 8), [f"expert.{number}" for number in range(100)]
    save_file({name: torch.zeros(8).bfloat16() for name in names}, tmp_path / "a.safetensors")
    model = torch.nn.Module()
    model.register_buffer("fused", OnDevice(held))
    placements = {name: [Placement(0, (1,), model.fused[n])] for n, name in enumerate(names)}
    monkeypatch.setattr(patcher, "place", lambda *_: placements)  # It needs real dispatch.
    change = np.array([3], "<u4"), np.array([0], "<u2"), np.array([0x3F80], "<u2")
    listed = MAGIC + b"".join(Delta(name, 0, *change).encode() for name in names)
    (path := tmp_path / "changes").write_bytes(listed)

    worker, staged = patcher.Patcher(model, None), []
    bus = crossing(
        lambda: staged.append(worker.stage(path, digest(listed).hex(), tmp_path, "", ""))
    )
    assert bus == Bus(to_host=1, to_device=100 * 8, waits=3) and not held.any()
    assert crossing(worker.apply, *staged) == Bus()
    assert held[:, 3].all() and held.sum() == 100
