"""Copy and cast many tensors on the host, on all cores."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from pulsenet._os.pool import WORKERS
from pulsenet._torch.window import Pair, copy_each

_SERIAL_WEIGHTS = 1 << 15  # torch copies up to this many on one core.


def copy_all(pairs: list[Pair]) -> None:
    is_threaded, serial = torch.get_num_threads() > 1, []  # torchrun turns threads off.
    for target, source in pairs:
        if len(pairs) == 1 or (is_threaded and target.numel() > _SERIAL_WEIGHTS):
            target.copy_(source)
        else:
            serial.append((target, source))
    if serial:
        in_shares(copy_each, serial)


def in_shares(work: Callable[[list[Pair]], object], pairs: list[Pair]) -> None:
    """Call `work` in threads, with shares of neighbouring pairs that weigh about the same."""
    sizes = [target.numel() for target, _ in pairs]
    each, done, shares = sum(sizes) // (4 * WORKERS) + 1, 0, defaultdict(list)
    for pair, size in zip(pairs, sizes, strict=True):
        shares[done // each].append(pair)
        done += size

    def run(share: list[Pair]) -> None:
        with torch.no_grad():
            work(share)

    with ThreadPoolExecutor(WORKERS, "pulsenet-copy") as pool:
        list(pool.map(run, shares.values()))
