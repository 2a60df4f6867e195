"""Keep a connection's failure from spreading to the host."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from pulsenet_daemon.p2p.transport import LinkError

log = logging.getLogger(__name__)


@contextmanager
def contained(peer: str) -> Iterator[None]:
    """Swallow any failure. One that is not the network's is a bug, and gets its traceback."""
    try:
        yield
    except* LinkError as failures:
        log.debug("The connection to %s ended: %s", peer, failures.exceptions[0])
    except* Exception:
        log.exception("An unexpected error ended the connection to %s.", peer)
