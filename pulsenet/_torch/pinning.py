"""Pin host memory, so that a GPU reads and writes it at the full speed of its bus."""

import logging
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

log = logging.getLogger("pulsenet")

_PORTABLE = 1  # cudaHostRegisterPortable: for all of this process's GPUs.


def pin(memory: torch.Tensor, device: torch.device, owner: object) -> None:
    """Pin `memory` for as long as `owner` lives. Copies are right without that, and slower."""
    cuda: Any = torch.cuda

    def register() -> int:
        cuda.set_device(device)  # Or this thread would start a context on the first GPU.
        return int(cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE))

    def unregister(process: int) -> None:
        if os.getpid() == process:  # A forked child must not call CUDA.
            with cuda.device(device):
                cuda.cudart().cudaHostUnregister(memory.data_ptr())

    # CUDA keeps a thread's last error, and the next kernel that the thread starts would raise it.
    with ThreadPoolExecutor(1, "pulsenet-pin") as pool:
        error = pool.submit(register).result()
    if error:
        log.warning(f"The snapshot cannot be pinned (CUDA error {error}), so `publish` is slower.")
    else:
        weakref.finalize(owner, unregister, os.getpid()).atexit = False
