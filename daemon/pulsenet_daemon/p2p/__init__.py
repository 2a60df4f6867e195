"""The transport on libp2p: TCP, Noise, admission, yamux and gossipsub.

No other package imports libp2p. See docs/internals/transport.md.

py-libp2p supplies the keys and peer ids, the Noise handshake and ciphers, and gossipsub's router,
wire format and signature check. That reaches into its private state, so its version is pinned,
and a test checks that a stock host still interoperates. These parts of it are replaced:

- `Swarm` and `BasicHost` end the host on any error in a stream handler. They never free an inbound
  slot, and so refuse everyone after 250 connections. They also bar a peer for 60 s after a failed
  dial, dial unasked, and share a port that is taken.
- Its multistream-select reads lines of any length, and takes two round trips where one will do.
- Its Noise session makes system calls for every 64 KiB, and gives up on a message that arrives in
  over 100 pieces.
- Its yamux can cut a Noise message when a call is cancelled, which ends the connection. It resets
  a writer whose reader pauses for 5 s, and never drops a frozen peer.
- `Pubsub` ends the host on a malformed frame or key, sends no gossip to a peer that reconnects
  quickly, and puts a signed copy of the sender's addresses in every RPC.
"""
