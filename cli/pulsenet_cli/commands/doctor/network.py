"""Whether the node can be reached, and can reach other members."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._store import home
from pulsenet._wording import listed
from pulsenet_cli.commands.doctor.examination import Examination, Finding
from pulsenet_daemon.status.verdict import level_of

_DIAL_SECONDS = 3
_REACH = (
    "Check that the trainer runs and that its port is open to this host, or give a member's "
    "address with --peer."
)


def check_port(exam: Examination) -> Iterator[Finding]:
    if node := exam.node:
        detail = f"It is reached at {', '.join(map(_place, node.addresses))}."
        if node.role == "trainer" and all(map(_is_loopback, node.addresses)):
            remedy = "Other hosts cannot dial that. For them, give --listen or --advertise."
            yield Finding("warning", detail, remedy)
        else:
            yield Finding("ok", detail)
        return
    from pulsenet_daemon.listener import listen

    place, http = exam.chosen["listen"].value, exam.chosen["http"].value
    with listen(*place):
        yield Finding("ok", f"Port {place[1]} on {place[0]} is free.")
        if http:
            with listen(*http, option="--http"):
                yield Finding("ok", f"Port {http[1]} on {http[0]} is free, for --http.")


def _place(address: str) -> str:
    return address.partition("/p2p/")[0]


def _is_loopback(address: str) -> bool:
    _, kind, name, *_ = address.split("/")
    return ip_address(name).is_loopback if kind.startswith("ip") else name == "localhost"


def check_peers(exam: Examination) -> Iterator[Finding]:
    if not (node := exam.node):
        yield _dial_members(exam)
        return
    faults = "".join(f" {fault}." for fault in node.unreachable)
    if neighbours := sum(peer.is_neighbour for peer in node.peers):
        detail = f"Members in touch: {len(node.peers):,}, of which {neighbours} directly.{faults}"
        yield Finding("warning", detail, _REACH) if faults else Finding("ok", detail)
    elif node.role == "trainer":
        remedy = "Give a peer a ticket from `pulsenet invite`, and open this node's port to it."
        yield Finding("warning", f"No peer is in touch.{faults}", remedy)
    else:
        yield Finding("failed", f"No other node is in touch.{faults}", _REACH)
    if ailing := [peer.name for peer in node.peers if level_of(peer, node.head) == "trouble"]:
        detail = f"These need attention: {listed(ailing, 5)}."
        yield Finding("warning", detail, "`pulsenet status NAME` says why.")


def _dial_members(exam: Examination) -> Finding:
    try:
        identity = exam.identity()
    except (PulsenetError, OSError):  # The ticket's check has said why.
        identity = None
    addresses = [*exam.chosen["peer"].value]
    if identity and not identity.channel_secret:
        reached = (known.reached for known in home.read_contacts(exam.data))
        addresses += [*identity.ticket.addresses, *filter(None, reached)]
    if not (addresses := list(dict.fromkeys(addresses))[: 2 * limits.ADDRESSES]):
        return Finding("skipped", "There is no member to dial.")
    with ThreadPoolExecutor(len(addresses)) as pool:
        faults = dict(zip(map(_place, addresses), pool.map(_dial, addresses), strict=True))
    if open_places := [place for place, fault in faults.items() if not fault]:
        return Finding("ok", f"A TCP connection is accepted at {listed(open_places, 3)}.")
    causes = listed([f"{place} ({fault})" for place, fault in faults.items()], 5)
    return Finding("failed", f"No member can be reached: {causes}.", _REACH)


def _dial(text: str) -> str | None:
    from pulsenet_daemon.p2p.addresses import parse_address

    try:
        address = parse_address(text)
        socket.create_connection((address.host, address.port), _DIAL_SECONDS).close()
    except OSError as error:
        return (error.strerror or str(error)).lower()
    except (PulsenetError, UnicodeError):
        return "not an address"
    return None
