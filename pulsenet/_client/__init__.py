"""Talk to a node through its socket. It goes into other people's images: no libp2p, no numba."""
