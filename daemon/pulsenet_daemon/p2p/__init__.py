"""The transport on libp2p: TCP, Noise, admission, yamux and gossipsub.

No other package imports libp2p. See docs/internals/transport.md.
"""

import logging

from pulsenet_daemon.p2p.addresses import check_address, endpoint_of
from pulsenet_daemon.p2p.host import open_transport, peer_id_of
from pulsenet_daemon.p2p.tcp import listen

__all__ = ["check_address", "endpoint_of", "listen", "open_transport", "peer_id_of"]

# libp2p logs a peer's every mistake, and its logger falls back to stderr if it has no handler.
logging.getLogger("libp2p").addHandler(logging.NullHandler())
