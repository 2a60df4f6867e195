"""What the commands and the Python API ask of a node."""

import itertools
from collections.abc import Mapping
from contextlib import ExitStack

import trio

from pulsenet._errors import PulsenetError
from pulsenet._format import control
from pulsenet._format.messages import Message
from pulsenet_daemon.api import waits
from pulsenet_daemon.api.locator import locate
from pulsenet_daemon.node import Node
from pulsenet_daemon.trainer import invitations, publication, recovery


async def respond(
    node: Node, request: control.Request, descriptors: Mapping[str, int], held: ExitStack
) -> Message:
    """`held` is closed when the client hangs up."""
    match request:
        case control.GetStatus():
            await node.call_for_roster()
            return node.status()
        case control.Invite():
            return invitations.invite(node, _channel_secret(node, "invite"), request)
        case control.Revoke(name):
            return await invitations.revoke(node, _channel_secret(node, "revoke"), name)
        case control.Publish():
            secret = _channel_secret(node, "publish")
            return await publication.publish(node, secret, request, descriptors)
        case control.Rollback(version):
            return await publication.rollback(
                node, _channel_secret(node, "roll back"), version, held
            )
        case control.Recover():
            secret = _channel_secret(node, "recover")
            async with node.publishing:
                return await recovery.recover(node, secret)
        case control.Wait():
            return await waits.wait(node, request)
        case control.Locate():
            return await locate(node, request, held)
        case control.GetLog(version, limit):
            history = itertools.islice(node.replica.store.chain.everything(version), limit)
            return control.Log(await trio.to_thread.run_sync(list, history))
        case control.Lookup(version):
            return await trio.to_thread.run_sync(lookup, node, version)
        case control.Verify(repair):
            return await node.reconciler.verify(repair)
        case control.Stop():
            return control.Stopping()


def lookup(node: Node, version: int) -> control.Found:
    chain = node.replica.store.chain
    if not (signed := chain.get(version)):
        raise PulsenetError(
            f"This node has no record of version {version}. `pulsenet log` lists those that it has."
        )
    step = signed.record.step
    later = itertools.takewhile(lambda record: record.version > version, chain.everything())
    # A recovery that signs this very version again has not gone back.
    steps = (r.step for r in later if not (r.is_recovery and r.state == signed.record.state))
    superseded = step is not None and any(each is not None and each <= step for each in steps)
    return control.Found(signed.record, superseded)


def _channel_secret(node: Node, verb: str) -> bytes:
    if node.identity.channel_secret is None:
        raise PulsenetError(
            f"Only the trainer can {verb}, and {node.settings.data_dir} belongs to a peer. "
            "Run this on the trainer's node."
        )
    return node.identity.channel_secret
