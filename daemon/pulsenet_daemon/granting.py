"""The trainer's side of wishes: it makes and signs one merged patch at a time."""

import logging
import time
from functools import partial
from pathlib import Path

import trio

from pulsenet._errors import PulsenetError
from pulsenet._format.merge import BASE_VERSION
from pulsenet._format.wire import Wish
from pulsenet._rules.anchoring import ANCHORS_KEPT
from pulsenet._rules.wishing import granted
from pulsenet._store.merging import merge
from pulsenet._store.replica import Copy, Replica
from pulsenet_daemon.wishing import Wishing
from pulsenet_daemon.work import Activity, Changes, explained

log = logging.getLogger("pulsenet.node")


async def grant(
    wishing: Wishing, replica: Replica, secret: bytes, first_model: Path | None, changes: Changes
) -> None:
    warned = None
    while True:
        changed, copy = changes.upcoming, replica.current
        wishes = wishing.unheld(_standing_wishes(replica))
        wishing.refused.intersection_update(wishes)
        due = (wish for wish in wishes if copy and wish.base < wish.least <= copy.record.version)
        if not copy or not (wish := next((w for w in due if w not in wishing.refused), None)):
            await changed.wait()
            continue
        began = time.monotonic()
        fault = await _merge(replica, secret, wish.base, copy, first_model)
        if fault and fault != warned:
            log.warning("%s", warned := fault)
        if not granted(wish, replica.holdings.merged):
            wishing.refused.add(wish)
        changes.notify()
        await trio.sleep(time.monotonic() - began)  # Publishing needs the cores more.


def _standing_wishes(replica: Replica) -> list[Wish]:
    """Once the first anchor is no longer offered, a seeded host needs a patch from it."""
    oldest = min(replica.holdings.anchors[-ANCHORS_KEPT:], default=BASE_VERSION)
    return [Wish(BASE_VERSION, oldest)] if oldest > BASE_VERSION else []


async def _merge(
    replica: Replica, secret: bytes, base: int, copy: Copy, first_model: Path | None
) -> str | None:
    """Say why not, if it cannot."""
    try:
        with explained():
            work = partial(merge, replica, secret, base, copy, first_model=first_model)
            await Activity().run("Merging", work)
        log.info("Versions %d to %d are merged into one patch.", base, copy.record.version)
    except PulsenetError as error:
        loss = " So --seed saves a new host little." if base == BASE_VERSION else ""
        return f"No merged patch from version {base} can be made. {error}{loss}"
    return None
