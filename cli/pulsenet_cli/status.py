"""The command that shows a node and the fleet."""

import time
from typing import Annotated, Any

import msgspec
from typer import Argument

from pulsenet._client.connection import Client
from pulsenet._errors import PulsenetError
from pulsenet._format import control
from pulsenet._wording import listed, size
from pulsenet_cli import terminal, words
from pulsenet_cli.options import DataDir, Json
from pulsenet_cli.terminal import table

_SILENCE_SECONDS = 10


def status(
    name: Annotated[
        str | None, Argument(help="A member's name or id.", show_default="this node and the fleet")
    ] = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Show this node and the fleet, or one member in full."""
    node = Client(data_dir).call(control.GetStatus(), control.Status, silence=_SILENCE_SECONDS)
    fields: dict[str, Any] = msgspec.structs.asdict(node)
    fields["peers"] = [msgspec.structs.asdict(peer) for peer in node.peers]
    fields["held"] = [msgspec.structs.asdict(hold) for hold in node.held]
    fields["progress"] = node.progress and msgspec.structs.asdict(node.progress)
    if name is None:
        terminal.result(as_json, fields, [*_about_node(node), "", *_about_peers(node.peers)])
    elif isinstance(member := _find(node, name), control.PeerStatus):
        about = {**msgspec.structs.asdict(member), "head": node.head}
        terminal.result(as_json, about, _about_member(member, node.head))
    else:
        terminal.result(as_json, fields, _about_node(node))


def _find(node: control.Status, name: str) -> control.Status | control.PeerStatus:
    members: list[control.Status | control.PeerStatus] = [node, *node.peers]
    found = [member for member in members if name in (member.name, member.id)]
    if len(found) > 1:
        ids = listed([member.id for member in found], most=5)
        raise PulsenetError(f"{len(found)} members are named {name!r}. Give an id instead: {ids}.")
    if not found:
        names = listed({member.name for member in members})
        raise PulsenetError(f"No member named {name[:80]!r} is in touch. These are: {names}.")
    return found[0]


def _about_node(node: control.Status) -> list[str]:
    rows = [
        ("Node", f"{node.name}, {node.role}, on channel {node.channel[:8]}"),
        ("State", node.state),
        ("Reason", node.reason),
        ("Doing", node.progress and terminal.describe(node.progress)),
        ("Has", node.version and words.version(node.version, node.step, node.hash or "")),
        ("Serving", node.serving and f"version {node.serving}"),
        ("Head", node.head and f"version {node.head}"),
        ("Warning", node.nonfinite and f"{node.nonfinite:,} weights became NaN or infinite in it"),
        ("Trainer", _about_trainer(node)),
        ("Path", node.path),
        *(("Held", f"version {each.version}, by {listed(each.holders)}") for each in node.held),
        *(("Address", address) for address in node.addresses),
        *(("No link", fault) for fault in node.unreachable if fault not in (node.reason or "")),
        ("Traffic", f"{size(node.bytes_received)} received, {size(node.bytes_sent)} sent"),
        ("Repairs", node.repairs),
    ]
    return table([row for row in rows if row[1]])


def _about_trainer(node: control.Status) -> str | None:
    if node.role == "trainer" or node.trainer == "running" or not node.trainer_seen:
        return None if node.role == "trainer" else node.trainer
    return f"{node.trainer}, last heard {_ago(node.trainer_seen)}"


def _about_member(member: control.PeerStatus, head: int | None) -> list[str]:
    route = "a neighbour" if member.is_neighbour else "through other members"
    rows = [
        ("Member", f"{member.name}, {member.role}"),
        ("State", member.state),
        ("Reason", member.reason),
        ("Has", f"version {member.version}" if member.version else "no version"),
        ("Serving", member.serving and f"version {member.serving}"),
        ("Head", head and f"version {head}"),
        ("Seen", f"{_ago(member.last_seen)}, {route}"),
        ("Invitation", member.invitation),
        ("Id", member.id),
    ]
    return table([row for row in rows if row[1]])


def _about_peers(peers: list[control.PeerStatus]) -> list[str]:
    if not peers:
        return ["No peer is in touch."]
    rows = [
        (p.name, p.role, p.state, p.version, _ago(p.last_seen), p.invitation, p.reason or "")
        for p in peers
    ]
    return table([("PEER", "ROLE", "STATE", "VERSION", "SEEN", "INVITATION", ""), *rows])


def _ago(moment: float) -> str:
    seconds = max(time.time() - moment, 0)
    return f"{seconds:.0f} s ago" if seconds < 600 else f"{seconds / 60:,.0f} min ago"
