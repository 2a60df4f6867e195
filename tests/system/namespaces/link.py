"""The line from a host or a site to the bridge, with its rate, delay and counters.

    eth0 ── inner ┄┄ outer ── port ── bridge
                            └ a veth pair, or a delay line

`inner` and `outer` are a modem: each sends a copy of what the other receives, through its own
queue. A copy belongs to no socket, so TCP learns of a full queue only by delay and loss, as on a
real path. A queue on `eth0` itself would push back on the sender, and flatter it.
"""

import fcntl
import os
import struct
import subprocess
import sys
from pathlib import Path

from system.namespaces.namespace import Namespace

FRAME_BYTES = 1514
BURST_SECONDS, BURST_FRAMES = 0.004, 2
QUEUE_SECONDS, QUEUE_FRAMES = 0.1, 16  # The larger counts: a slow line still takes a first window.

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


class Link:
    def __init__(self, core: Namespace, end: Namespace, number: int, round_trip: float) -> None:
        self._core, self.port = core, f"port{number}"
        self._inner, self._outer = inner, outer = f"inner{number}", f"outer{number}"
        core.ip(f"link add {inner} type veth peer name eth0 netns {end.path}")
        if round_trip:
            self._lay_delay_line(round_trip / 2)
        else:
            core.ip(f"link add {outer} type veth peer name {self.port}")
        core.ip(
            *(f"link set {device} txqueuelen 20000 up" for device in (inner, outer, self.port)),
            f"link set {self.port} master bridge0",
            # Losses and counters must meet packets of the real size. Turning GSO off at `eth0`
            # instead would waste a third of TCP's send buffer.
            f"link set {outer} gso_max_segs 1",
        )
        for source, sink in (inner, outer), (outer, inner):
            core.tc(
                f"qdisc add dev {source} ingress",
                f"filter add dev {source} ingress u32 match u32 0 0 "
                f"action mirred egress mirror dev {sink} drop",
            )

    def shape(self, up: float, down: float) -> None:
        """In bits a second, of whole Ethernet frames."""
        for device, rate in (self._outer, up), (self._inner, down):
            burst = max(rate / 8 * BURST_SECONDS, BURST_FRAMES * FRAME_BYTES)
            queue = max(rate / 8 * QUEUE_SECONDS, QUEUE_FRAMES * FRAME_BYTES)
            self._core.tc(
                f"qdisc replace dev {device} root tbf "
                f"rate {rate:.0f}bit burst {burst:.0f} limit {queue:.0f}"
            )

    def bytes_up(self) -> int:
        """Of the frames that got through the queue, with their headers."""
        return self._core.bytes_sent(self._outer)

    def bytes_down(self) -> int:
        return self._core.bytes_sent(self._inner)

    def _lay_delay_line(self, delay: float) -> None:
        with self._core.inside():
            taps = [_open_tap(self._outer), _open_tap(self.port)]
            program = Path(__file__).with_name("delay_line.py")
            line = subprocess.Popen(
                [sys.executable, "-IS", program, *map(str, taps), str(delay)],
                stdin=subprocess.PIPE,
                pass_fds=taps,
                start_new_session=True,
            )
        self._core.cleanup.enter_context(line)
        os.setpriority(os.PRIO_PROCESS, line.pid, -15)  # Or busy hosts would lengthen the delay.
        for tap in taps:
            os.close(tap)


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    return tap
