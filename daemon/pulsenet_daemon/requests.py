"""What the commands and the Python API ask of a node."""

import itertools
import logging
import secrets
import time
from collections.abc import Mapping
from contextlib import ExitStack

import trio

from pulsenet._checkpoint.parallel import OnProgress
from pulsenet._checkpoint.source import Source
from pulsenet._errors import PulsenetError, UsageError
from pulsenet._format import control, invitation
from pulsenet._format.messages import Message
from pulsenet._format.record import Signed, check_labels
from pulsenet._format.ticket import Ticket, addresses_to_share, encode_ticket
from pulsenet._rules.surprises import surprises
from pulsenet._store import publishing
from pulsenet_daemon import waiting
from pulsenet_daemon.locating import locate
from pulsenet_daemon.node import Node

log = logging.getLogger("pulsenet.node")


async def respond(
    node: Node, request: control.Request, descriptors: Mapping[str, int], held: ExitStack
) -> Message:
    """`held` is closed when the client hangs up."""
    match request:
        case control.GetStatus():
            return node.status()
        case control.Invite(name):
            return invite(node, name)
        case control.Publish():
            return await publish(node, request, descriptors)
        case control.Wait():
            return await waiting.wait(node, request)
        case control.Locate():
            return await locate(node, request, held)
        case control.GetLog(version, limit):
            history = itertools.islice(node.replica.store.chain.history(version), limit)
            return control.Log(await trio.to_thread.run_sync(list, history))
        case control.Lookup(version):
            return await trio.to_thread.run_sync(lookup, node, version)
        case control.Verify(repair):
            return await node.reconciler.verify(repair)


def invite(node: Node, name: str | None) -> control.Invited:
    if name == invitation.TRAINER:
        raise UsageError(f"The trainer's own invitation is named {name!r}. Choose another name.")
    name = f"guest-{secrets.token_hex(3)}" if name is None else name
    membership = invitation.invite(_channel_secret(node, "invite"), name, time.time())
    members = (neighbour.hello.addresses for neighbour in node.neighbours)
    addresses = addresses_to_share(node.transport.addresses, members)
    return control.Invited(name, encode_ticket(Ticket(membership, addresses)))


async def publish(
    node: Node, request: control.Publish, descriptors: Mapping[str, int]
) -> control.Publication:
    secret, replica = _channel_secret(node, "publish"), node.replica
    source = await trio.to_thread.run_sync(Source, descriptors)
    if not source.layout.tensors:
        raise PulsenetError("The checkpoint has no tensors. Save the model again.")
    offer = publishing.Offer(source, request.step, check_labels(request.labels))

    def work(on_progress: OnProgress) -> Signed:
        if newest > replica.store.chain.highest:
            raise PulsenetError(
                f"A peer knows of version {newest}, which this trainer lacks, so publishing "
                "would fork the chain. Check that no other trainer uses this key."
            )
        return publishing.publish(replica, secret, offer, node.settings.anchor_every, on_progress)

    newest = node.heads.newest or 0
    before = replica.copy.folder.manifest.layout if replica.copy else None
    signed = await node.reconciler.publish(work)
    log.info("Version %d is published.", signed.version)
    await node.transport.announce(signed.encoded)
    notes = surprises(before, source.layout) + ([node.conflict] if node.conflict else [])
    return control.Publication(signed.record, notes)


def lookup(node: Node, version: int) -> control.Found:
    chain = node.replica.store.chain
    if not (signed := chain.get(version)):
        raise PulsenetError(
            f"This node has no record of version {version}. `pulsenet log` lists those that it has."
        )
    step = signed.record.step
    later = itertools.takewhile(lambda record: record.version > version, chain.history())
    superseded = step is not None and any(r.step is not None and r.step <= step for r in later)
    return control.Found(signed.record, superseded)


def _channel_secret(node: Node, verb: str) -> bytes:
    if node.identity.channel_secret is None:
        raise PulsenetError(
            f"Only the trainer can {verb}, and {node.settings.data_dir} belongs to a peer. "
            "Run this on the trainer's node."
        )
    return node.identity.channel_secret
