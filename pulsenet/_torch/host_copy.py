"""Copy and cast many tensors on the host, on all cores."""

from concurrent.futures import ThreadPoolExecutor

import torch

from pulsenet._os.pool import WORKERS

_SERIAL_WEIGHTS = 1 << 15  # torch copies up to this many on one core.


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    is_threaded = torch.get_num_threads() > 1  # torchrun turns that off.
    serial_targets, serial_sources = [], []
    for target, source in zip(targets, sources, strict=True):
        if is_threaded and target.numel() > _SERIAL_WEIGHTS:
            target.copy_(source)
        else:
            serial_targets.append(target)
            serial_sources.append(source)

    def copy_share(first: int) -> None:
        with torch.no_grad():
            torch._foreach_copy_(serial_targets[first::shares], serial_sources[first::shares])

    shares = min(4 * WORKERS, len(serial_targets))
    with ThreadPoolExecutor(WORKERS, "pulsenet-copy") as pool:
        list(pool.map(copy_share, range(shares)))
