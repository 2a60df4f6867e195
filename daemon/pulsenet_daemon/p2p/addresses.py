"""Read the multiaddrs that a node dials, and write the ones that it is reached at."""

import re
import socket
from dataclasses import dataclass
from ipaddress import ip_address

from libp2p.utils.address_validation import get_available_interfaces

from pulsenet._errors import UsageError

MAX_OWN_ADDRESSES = 8
LOOPBACK = {4: "127.0.0.1", 6: "::1"}
EXAMPLE = "/ip4/192.0.2.7/tcp/7857/p2p/12D3KooW..."
FAMILIES = {
    "ip4": socket.AF_INET,
    "ip6": socket.AF_INET6,
    "dns": socket.AF_UNSPEC,
    "dns4": socket.AF_INET,
    "dns6": socket.AF_INET6,
}
MULTIADDR = re.compile(rf"/({'|'.join(FAMILIES)})/([^/]{{1,253}})/tcp/([0-9]{{1,5}})/p2p/([^/]*)")
HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
ED25519_PEER_ID = re.compile(r"12D3KooW[1-9A-HJ-NP-Za-km-z]{44}")


@dataclass(frozen=True)
class Address:
    family: socket.AddressFamily
    host: str
    port: int
    peer_id: str


def check_address(text: str) -> str:
    """The peer id that an address ends in. Raises `UsageError` for a bad address."""
    return parse_address(text).peer_id


def parse_address(text: str) -> Address:
    def refusal(fault: str) -> UsageError:
        return UsageError(
            f"{text[:400]!r} {fault}. Copy one from `pulsenet status`. It looks like {EXAMPLE}"
        )

    if not (match := MULTIADDR.fullmatch(text)):
        raise refusal("is not a peer's address")
    kind, host, port, peer_id = match.groups()
    if not _is_host(kind, host):
        raise refusal(f"has no valid host after /{kind}")
    if not 0 < int(port) < 65536:
        raise refusal("has a port outside 1 to 65535")
    if not ED25519_PEER_ID.fullmatch(peer_id):
        raise refusal("does not end in a whole peer id")
    return Address(FAMILIES[kind], host, int(port), peer_id)


def own_addresses(host: str, port: int, peer_id: str) -> list[str]:
    """Where a listener bound to the IP address `host` can be dialled, loopback last."""
    bound = ip_address(host)
    ips = [bound]
    if bound.is_unspecified:
        # A listener on :: takes IPv4 as well.
        found = (ip_address(str(each).split("/")[2]) for each in get_available_interfaces(port))
        ips = [ip for ip in found if ip.version <= bound.version]
        ips = [ip for ip in ips if not (ip.is_link_local or ip.is_loopback)]
        ips.append(ip_address(LOOPBACK[bound.version]))
    return [f"/ip{ip.version}/{ip}/tcp/{port}/p2p/{peer_id}" for ip in ips[:MAX_OWN_ADDRESSES]]


def endpoint_of(host: str, port: int) -> str:
    """An endpoint to advertise: an address without its peer id."""
    kind = next((kind for kind in ("ip4", "ip6", "dns") if _is_host(kind, host)), None)
    is_bad_ip = kind == "dns" and host.replace(".", "").isdigit()
    is_wildcard = kind in ("ip4", "ip6") and ip_address(host).is_unspecified
    if not kind or is_bad_ip or is_wildcard or len(host) > 253:
        raise UsageError(
            f"Others cannot dial {host[:80]!r}. Give --advertise this host's public IP or name."
        )
    if not 0 < port < 65536:
        raise UsageError(f"Port {port} is outside 1 to 65535. Give --advertise the mapped port.")
    return f"/{kind}/{host}/tcp/{port}"


def _is_host(kind: str, host: str) -> bool:
    if kind.startswith("dns"):
        return HOST_NAME.fullmatch(host) is not None
    try:
        return kind == f"ip{ip_address(host).version}" and "%" not in host
    except ValueError:
        return False
