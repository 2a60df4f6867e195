"""The transport on libp2p: TCP, Noise, admission, yamux and gossipsub. See docs/transport.md.

No other package imports libp2p.
"""

import logging

from pulsenet_daemon.p2p.addresses import check_address, place_of
from pulsenet_daemon.p2p.host import open_transport, peer_id_of
from pulsenet_daemon.p2p.tcp import listen

__all__ = ["check_address", "listen", "open_transport", "peer_id_of", "place_of"]

# libp2p logs a peer's every mistake, and its logger falls back to stderr if it has no handler.
logging.getLogger("libp2p").addHandler(logging.NullHandler())
