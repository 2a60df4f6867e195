"""Copy and cast many tensors on the host, on all cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch

from pulsenet._os.pool import RANK_WORKERS

Many = list[torch.Tensor]  # Targets and sources go in two lists, to spare the garbage collector.

_SERIAL_WEIGHTS = 1 << 15  # torch copies up to this many on one core.


def copy_all(targets: Many, sources: Many) -> None:
    is_threaded = torch.get_num_threads() > 1  # torchrun turns that off.
    serial_targets, serial_sources = [], []
    for target, source in zip(targets, sources, strict=True):
        if is_threaded and target.numel() > _SERIAL_WEIGHTS:
            target.copy_(source)
        else:
            serial_targets.append(target)
            serial_sources.append(source)
    in_shares(torch._foreach_copy_, serial_targets, serial_sources)


def in_shares(work: Callable[[Many, Many], object], targets: Many, sources: Many) -> None:
    """Call `work` in threads, with shares of neighbouring tensors that weigh about the same."""
    starts = np.cumsum([0, *map(torch.Tensor.numel, targets)])
    cuts = starts[:-1].searchsorted(np.linspace(0, starts[-1], 4 * RANK_WORKERS, endpoint=False))

    def run(share: tuple[int, int]) -> None:
        with torch.no_grad():
            work(targets[slice(*share)], sources[slice(*share)])

    with ThreadPoolExecutor(RANK_WORKERS, "pulsenet-copy") as pool:
        list(pool.map(run, pairwise(sorted({*cuts.tolist(), len(targets)}))))
