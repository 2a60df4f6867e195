"""Carry frames between two TAP devices, late. It stands in for netem, which some kernels lack.

It is run with the devices' descriptors and the seconds of delay, and ends when stdin closes.
"""

import os
import select
import sys
import time
from collections import deque
from contextlib import suppress

TICK_SECONDS = 0.001  # Waking for every frame would cost more than carrying it.
FRAME_BYTES = 2048


def carry(left: int, right: int, delay: float) -> None:
    other = {left: right, right: left}
    frames = deque[tuple[float, int, bytes]]()
    while True:
        patience = max(0, frames[0][0] - time.monotonic()) if frames else None
        ready = select.select([left, right, sys.stdin], [], [], patience)[0]
        if sys.stdin in ready:
            return
        now = time.monotonic()
        for tap in ready:
            with suppress(BlockingIOError):
                while True:
                    frames.append((now + delay, other[tap], os.read(tap, FRAME_BYTES)))
        while frames and frames[0][0] <= now + TICK_SECONDS:
            os.write(*frames.popleft()[1:])
        time.sleep(max(0, now + TICK_SECONDS - time.monotonic()))


if __name__ == "__main__":
    carry(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
