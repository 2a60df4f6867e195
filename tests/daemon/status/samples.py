"""Statuses made by hand."""

from pulsenet._format.control import PeerStatus, Status

NOW = 1_800_000_000.0
# Markup, a terminal's escapes, a new line, a quote and a turn of the writing's direction.
AWKWARD = '<b id="x">&amp;</b>\x1b[2J\x9b1m\r\nfake "\\\u202e'
AWKWARD_AS_TEXT = r'<b id="x">&amp;</b>\x1b[2J\x9b1m\r\nfake "\\u202e'


def peer(name="peer", version=9, **changes):
    fields = {"id": f"id-{name}", "name": name, "role": "inference", "invitation": "fleet"}
    fields |= {"state": "current" if version == 9 else "syncing", "reason": None}
    fields |= {"version": version, "serving": None, "last_seen": NOW - 2, "is_neighbour": True}
    return PeerStatus(**fields | changes)


def status(*peers, **changes):
    fields = {"id": "id", "name": "own", "channel": "c0ffee00" * 8, "role": "trainer"}
    fields |= {"invitation": "own", "state": "current", "reason": None, "head": 9, "version": 9}
    fields |= {"step": 80, "hash": "ab" * 32, "path": "/w/v9", "serving": None, "progress": None}
    fields |= {"addresses": [], "peers": list(peers), "unreachable": [], "published": NOW - 300}
    fields |= {"bytes_sent": 1000, "bytes_received": 2000, "repairs": 0}
    return Status(**fields | changes)


def thousand():
    fleet = [peer(f"gpu-{number:04}") for number in range(997)]
    stuck = peer("z-stuck", 8, state="stuck", reason="The disk is full. " * 15)
    return status(*fleet, peer("x-near", 8), peer("y-far", 2), stuck)


def awkward():
    other = peer(AWKWARD, role=AWKWARD, state=AWKWARD, invitation=AWKWARD, reason=AWKWARD)
    return status(other, reason=AWKWARD, labels={AWKWARD: AWKWARD}, unreachable=["at " + AWKWARD])
