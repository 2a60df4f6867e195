"""Gossip on one topic, routed by libp2p's gossipsub.

`Gossip` stands in for libp2p's `Pubsub`, which learns of links late, lets a peer's bad bytes end
the host, and keeps state for any topic that a peer names. Here a neighbour's state lives exactly
as long as its link, and the router sees only what concerns our topic.
"""

import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, cast

import trio
from google.protobuf.message import DecodeError
from libp2p.crypto.keys import KeyPair
from libp2p.peer.id import ID
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11, GossipSub
from libp2p.pubsub.pb.rpc_pb2 import RPC, ControlGraft, ControlIWant, ControlMessage, Message
from libp2p.pubsub.rpc_queue import RpcQueue
from libp2p.pubsub.validators import PUBSUB_SIGNING_PREFIX, signature_validator

from pulsenet._format import limits
from pulsenet_daemon.p2p.pipe import Pipe, delimit, read_delimited
from pulsenet_daemon.p2p.transport import BreachError

PROTOCOL = PROTOCOL_ID_V11
MAX_NEIGHBOURS = 128
MAX_RPC_BYTES = limits.MESSAGE_BYTES + 1024  # Room for the author, topic and signature.
MAX_QUEUED_RPCS = 32  # For each neighbour. Further ones are dropped.
MAX_CACHED = 128
MAX_SEEN = 8192
SEQUENCE_BYTES = 8


class Router(GossipSub):
    def __init__(self) -> None:
        super().__init__(
            [PROTOCOL],
            degree=8,
            degree_low=6,
            degree_high=MAX_NEIGHBOURS,  # A pruned peer would hear nothing for a minute.
            heartbeat_interval=1,
            adaptive_gossip_enabled=False,  # It slows the heartbeat to 30 s in a small mesh.
            spam_protection_enabled=False,  # It silently drops all but 10 messages a second.
            eclipse_protection_enabled=False,  # It ignores backoff when peers share an IP.
            max_pending_messages_per_peer=1,  # They are never sent: a subscriber gets the cache.
        )
        self.scorer = None  # Every neighbour is a member, and a late head is no offence.
        # Only adaptive gossip trims these.
        self.recent_message_deliveries = cast(Any, defaultdict(lambda: deque(maxlen=1)))

    async def publish(self, msg_forwarder: ID, pubsub_msg: Message) -> None:
        while len(self.mcache.msgs) >= MAX_CACHED:  # The cache is otherwise bounded only by age.
            self.mcache.shift()
        await super().publish(msg_forwarder, pubsub_msg)

    def _check_equivocation(self, msg: Message) -> bool:
        """Skip the inherited check, which keeps whole messages. Seen ids never get this far."""
        return True

    def remove_peer(self, peer_id: ID) -> None:
        super().remove_peer(peer_id)
        for backoffs in self.back_off.values():
            backoffs.pop(peer_id, None)


class SeenIds:
    """The newest message ids. libp2p's cache has no bound, and starts a thread."""

    def __init__(self) -> None:
        self._ids: OrderedDict[bytes, None] = OrderedDict()

    def has(self, message_id: bytes) -> bool:
        return message_id in self._ids

    def add(self, message_id: bytes) -> None:
        self._ids[message_id] = None
        if len(self._ids) > MAX_SEEN:
            self._ids.popitem(last=False)


class Gossip:
    def __init__(self, identity: KeyPair, topic: str, overhear: Callable[[bytes], bool]) -> None:
        self._identity = identity
        self._own_id = ID.from_pubkey(identity.public_key)
        self._topic = topic
        self._overhear = overhear
        self._sequence = count(time.time_ns())  # Neighbours remember the ids of our last run.
        self._subscribers: set[ID] = set()
        # The router reads these four, and calls `get_message_id`.
        self.peer_queues: dict[ID, RpcQueue] = {}
        self.peers = self.peer_queues.keys()
        self.peer_topics = {topic: self._subscribers}
        self.seen_messages = SeenIds()
        self._router = Router()
        self._router.attach(cast(Any, self))
        self._router.mesh[topic] = set()

    @staticmethod
    def get_message_id(message: Message) -> bytes:
        return message.from_id + message.seqno

    async def keep_mesh(self) -> None:
        await self._router.heartbeat()

    async def announce(self, data: bytes) -> None:
        if len(data) > limits.MESSAGE_BYTES:
            raise ValueError(f"{len(data)} bytes are too many to gossip")
        await trio.lowlevel.checkpoint()
        message = Message(
            from_id=self._own_id.to_bytes(),
            data=data,
            seqno=next(self._sequence).to_bytes(SEQUENCE_BYTES),
            topicIDs=[self._topic],
        )
        signed = PUBSUB_SIGNING_PREFIX.encode() + message.SerializeToString()
        message.signature = self._identity.private_key.sign(signed)
        self.seen_messages.add(self.get_message_id(message))
        await self._router.publish(self._own_id, message)

    @contextmanager
    def neighbour(self, peer: ID) -> Iterator[None]:
        """Register a neighbour. Within the block, run `tell` and `hear` on its gossip streams."""
        queue = self.peer_queues[peer] = RpcQueue(MAX_QUEUED_RPCS, MAX_RPC_BYTES)
        queue.push(RPC(subscriptions=[RPC.SubOpts(subscribe=True, topicid=self._topic)]), True)
        self._router.add_peer(peer, PROTOCOL)
        try:
            yield
        finally:
            self._router.remove_peer(peer)
            self._subscribers.discard(peer)
            del self.peer_queues[peer]

    async def tell(self, peer: ID, pipe: Pipe) -> None:
        while (rpc := await self.peer_queues[peer].pop()) is not None:
            await pipe.write(delimit(rpc.SerializeToString()))

    async def hear(self, peer: ID, pipe: Pipe) -> None:
        while True:
            try:
                rpc = RPC.FromString(await read_delimited(pipe, MAX_RPC_BYTES))
            except DecodeError:
                raise BreachError("the peer sent malformed gossip") from None
            if ours := [each for each in rpc.subscriptions if each.topicid == self._topic]:
                await self._set_subscribed(peer, ours[-1].subscribe)
            for message in rpc.publish:
                await self._receive(peer, message)
            await self._handle_control(peer, rpc.control)

    async def _set_subscribed(self, peer: ID, subscribed: bool) -> None:
        if not subscribed:
            self._subscribers.discard(peer)
            self._router.mesh[self._topic].discard(peer)
        elif peer not in self._subscribers:
            self._subscribers.add(peer)
            await self._router.on_peer_subscribed(peer, self._topic)
            # Offer what was announced while the link was coming up.
            if recent := self._router.mcache.window(self._topic):
                await self._router.emit_ihave(self._topic, recent, peer)

    async def _receive(self, peer: ID, message: Message) -> None:
        await trio.lowlevel.checkpoint()
        message_id = self.get_message_id(message)
        if self.seen_messages.has(message_id) or message.from_id == self._own_id.to_bytes():
            return
        if list(message.topicIDs) != [self._topic]:
            return
        if not _is_valid(message):
            raise BreachError("the peer sent forged or oversized gossip")
        self.seen_messages.add(message_id)
        if self._overhear(message.data):
            await self._router.publish(peer, message)

    async def _handle_control(self, peer: ID, control: ControlMessage) -> None:
        router, topic = self._router, self._topic
        for offer in control.ihave:
            if offer.topicID == topic:
                await router.handle_ihave(offer, peer)
        # The router would copy a message once for each time that it is named.
        if wanted := dict.fromkeys(each for want in control.iwant for each in want.messageIDs):
            await router.handle_iwant(ControlIWant(messageIDs=wanted), peer)
        if any(graft.topicID == topic for graft in control.graft):
            await router.handle_graft(ControlGraft(topicID=topic), peer)
        for prune in control.prune:
            if prune.topicID == topic:
                prune.ClearField("peers")  # The router would dial them.
                await router.handle_prune(prune, peer)


def _is_valid(message: Message) -> bool:
    if len(message.seqno) != SEQUENCE_BYTES or len(message.data) > limits.MESSAGE_BYTES:
        return False
    try:
        return signature_validator(message)
    except Exception:  # It lets out whatever a malformed key raises.
        return False
