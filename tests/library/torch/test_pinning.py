"""Pinning, against a mock of CUDA's runtime."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from pulsenet._torch.pinning import pin


class Owner:
    pass


@pytest.mark.parametrize("error", [0, 2])
def test_memory_is_pinned_while_its_owner_lives_or_else_a_warning_says_so(
    monkeypatch, caplog, error
):
    def register(address, size, flags):
        assert threading.current_thread() is not caller  # Its next kernel would get the error.
        pinned.update({} if error else {address: size})
        return error

    pinned, caller = {}, threading.current_thread()
    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    memory, owner = torch.zeros(5), Owner()
    pin(memory, torch.device("cuda", 1), owner)
    assert pinned == ({} if error else {memory.data_ptr(): 20})
    assert ("cannot be pinned" in caplog.text) == bool(error)
    del owner
    assert not pinned
