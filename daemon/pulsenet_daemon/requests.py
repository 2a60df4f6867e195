"""What the commands and the Python API ask of a node."""

import itertools
import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import trio

from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.source import Source
from pulsenet._disk import lease
from pulsenet._errors import BadDataError, PulsenetError
from pulsenet._format import control, invitation
from pulsenet._format.messages import Message
from pulsenet._format.record import Record, Signed, check_labels
from pulsenet._format.ticket import Ticket, addresses_to_share, encode_ticket
from pulsenet._store import publishing
from pulsenet_daemon import waiting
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
            return control.Publication((await publish(node, request, descriptors)).record)
        case control.Wait():
            return control.Reached(await waiting.wait(node, request))
        case control.Locate():
            return await locate(node, request, held)
        case control.GetLog(version, limit):
            history = itertools.islice(node.replica.store.chain.history(version), limit)
            return control.Log(await trio.to_thread.run_sync(list, history))
        case control.Lookup(version):
            return await trio.to_thread.run_sync(lookup, node, version)
        case control.Verify(repair):
            return await verify(node, repair)


def invite(node: Node, name: str | None) -> control.Invited:
    name = f"guest-{secrets.token_hex(3)}" if name is None else name
    membership = invitation.invite(_channel_secret(node, "invite"), name)
    members = (neighbour.hello.addresses for neighbour in node.neighbours)
    addresses = addresses_to_share(node.transport.addresses, members)
    return control.Invited(name, encode_ticket(Ticket(membership, addresses)))


async def publish(node: Node, request: control.Publish, descriptors: Mapping[str, int]) -> Signed:
    secret, replica = _channel_secret(node, "publish"), node.replica
    source = await trio.to_thread.run_sync(Source, descriptors)
    offer = publishing.Offer(source, request.step, check_labels(request.labels))
    work = partial(publishing.publish, replica, secret, offer, node.settings.anchor_every)

    async def attempt() -> Signed:
        await node.reconciler.catch_up()
        await node.reconciler.tidy()
        if (newest := node.heads.newest or 0) > replica.store.chain.highest:
            raise PulsenetError(
                f"A peer knows of version {newest}, which this trainer lacks, so publishing "
                "would fork the chain. Check that no other trainer uses this key."
            )
        return await node.activity.run("Publishing", work)

    async with node.reconciler.lock:
        try:
            signed = await attempt()
        except BadDataError:  # The base is damaged. Repair it like any peer.
            if replica.copy:
                replica.doubt(replica.copy.folder.path)
            signed = await attempt()
        finally:
            node.changes.notify()
    log.info("Version %d is published.", signed.version)
    await node.transport.announce(signed.encoded)
    return signed


async def locate(node: Node, request: control.Locate, held: ExitStack) -> control.Located:
    if request.damaged:
        node.replica.doubt(Path(request.damaged))
        async with node.reconciler.lock:
            await node.reconciler.catch_up()
    record, folder = await _find(node, request)
    # Until the client has a lease of its own.
    if (descriptor := lease.hold(folder.path)) is not None:
        held.callback(os.close, descriptor)
    return control.Located(record, str(folder.path), folder.manifest.encode())


async def _find(node: Node, request: control.Locate) -> tuple[Record, Folder]:
    version = request.version

    def obstacle() -> str | None:
        lacking = waiting.lack(node, version or 1)
        is_idle = node.has_asked_around and node.condition()[0] not in ("syncing", "repairing")
        if lacking and is_idle and not request.patient:
            raise PulsenetError(lacking)
        return lacking

    while True:
        await waiting.until_clear(node, obstacle, request.timeout)
        if current := node.replica.current:  # A thread may have withdrawn it just now.
            break
    if version is None or version == current.record.version:
        return current.record, current.folder
    async with node.reconciler.lock:
        if built := await node.reconciler.builder.build(version, version):
            return built
    oldest = min(node.replica.holdings.anchors, default=current.record.version)
    raise PulsenetError(
        f"Version {version} is no longer kept, here or by a neighbour. "
        f"This node has versions {oldest} to {current.record.version}."
    )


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


async def verify(node: Node, repair: bool) -> control.Verified:
    check = partial(node.activity.run, "Verifying", node.replica.damage)
    async with node.reconciler.lock:
        try:
            found = remaining = await check()
            if found and repair:
                await node.reconciler.catch_up()
                await node.reconciler.tidy()
                remaining = await check()
        finally:
            node.changes.notify()
    return control.Verified(found, remaining)


def _channel_secret(node: Node, verb: str) -> bytes:
    if node.identity.channel_secret is None:
        raise PulsenetError(
            f"Only the trainer can {verb}, and {node.settings.data_dir} belongs to a peer. "
            "Run this on the trainer's node."
        )
    return node.identity.channel_secret
