"""Hosts, sites and NATs around one bridge, for the tests here and for `benchmarks/swarm`.

The bridge has a namespace of its own, so the machine's network is untouched and nothing leads out.

| Addresses | Whose |
| --- | --- |
| 198.18.0.N, or 2001:db8::N | Ordinary hosts, and the outside of each site's router |
| 198.18.N.0/24 | A site that all can reach |
| 192.168.N.0/24 | A site behind NAT |
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_network
from itertools import count

from system.namespaces.link import Link
from system.namespaces.namespace import Namespace

_GATEWAY = "198.18.0.254"


class Host(Namespace):
    link: Link  # In a site, the uplink that all its hosts share.
    address: str

    def __init__(self, cleanup: ExitStack, congestion: str) -> None:
        super().__init__(cleanup)
        self.congestion = congestion

    def connect(self, link: Link, address: str, gateway: str | None) -> None:
        self.link, self.address = link, address
        subnet = ip_network(f"{address}/{64 if ':' in address else 24}", strict=False)
        # By route, because the machine limits what a namespace may have as its default.
        way = f"dev eth0 congctl {self.congestion}"
        self.ip(
            "link set eth0 up",
            f"address add {address}/{subnet.prefixlen} dev eth0 noprefixroute"
            + " nodad" * (subnet.version == 6),
            f"route add {subnet} {way}",
            *([f"route add default via {gateway} {way}"] if gateway else []),
        )

    def lose(self, share: float) -> None:
        """Drop that share of the packets that arrive, at random."""
        self._drop(f"numgen random mod 1000000 < {share * 1e6:.0f}")

    def hear_only(self, other: "Host") -> None:
        self._drop(f"ip saddr != {other.address}")

    def _drop(self, match: str) -> None:
        self.nft(
            "add table inet faults",
            "add chain inet faults arriving { type filter hook prerouting priority raw; }",
            f"add rule inet faults arriving iifname eth0 {match} drop",
        )


class Site:
    """Hosts on a fast LAN, behind one router."""

    def __init__(self, router: Host, prefix: str) -> None:
        self.router, self._prefix, self._numbers = router, prefix, count(2)
        router.sysctl("ipv4/ip_forward", 1)
        router.ip("link add lan up type bridge", f"address add {prefix}.1/24 dev lan")

    def host(self) -> Host:
        host, number = Host(self.router.cleanup, self.router.congestion), next(self._numbers)
        self.router.ip(
            f"link add port{number} up master lan type veth peer name eth0 netns {host.path}"
        )
        host.connect(self.router.link, f"{self._prefix}.{number}", f"{self._prefix}.1")
        return host


class Nat(Site):
    """Its hosts can dial out. Whoever dials in gets no answer, except at a mapped port."""

    def __init__(self, router: Host, prefix: str) -> None:
        super().__init__(router, prefix)
        router.nft(
            "add table nat",
            "add chain nat inward { type nat hook prerouting priority dstnat; }",
            "add chain nat outward { type nat hook postrouting priority srcnat; }",
            "add chain nat guard { type filter hook prerouting priority filter; }",
            "add rule nat outward oifname eth0 masquerade",
            "add rule nat guard iifname eth0 ct state new ct status ! dnat drop",
        )

    def map_port(self, public_port: int, host: Host, port: int) -> None:
        self.router.nft(
            f"add rule nat inward iifname eth0 tcp dport {public_port} dnat {host.address}:{port}"
        )


class Network(ExitStack):
    """Leaving it removes everything. A link adds `round_trip` seconds to paths that cross it."""

    def __init__(self, congestion: str = "cubic") -> None:
        super().__init__()
        self._core, self._numbers, self._congestion = Namespace(self), count(1), congestion
        self._core.sysctl("ipv4/ip_forward", 1)
        self._core.sysctl("ipv4/conf/all/send_redirects", 0)
        self._core.sysctl("ipv4/conf/default/send_redirects", 0)
        self._core.ip(
            # A bridge otherwise takes its address from its ports, and changes it with them.
            "link add bridge0 address 02:00:00:00:00:01 up type bridge mcast_snooping 0",
            "link add island up type bridge mcast_snooping 0",
            f"address add {_GATEWAY}/24 dev bridge0",
            "route add blackhole default",  # As on the internet, a wrong address is silent.
        )

    def host(self, round_trip: float = 0, *, ipv6_only: bool = False) -> Host:
        host, number = Host(self, self._congestion), next(self._numbers)
        link = Link(self._core, host, number, round_trip)
        if ipv6_only:
            host.connect(link, f"2001:db8::{number}", None)
        else:
            host.connect(link, f"198.18.0.{number}", _GATEWAY)
        return host

    def site(self, round_trip: float = 0) -> Site:
        router, prefix = self.host(round_trip), f"198.18.{next(self._numbers)}"
        self._core.ip(f"route add {prefix}.0/24 via {router.address}")
        return Site(router, prefix)

    def nat(self, round_trip: float = 0) -> Nat:
        return Nat(self.host(round_trip), f"192.168.{next(self._numbers)}")

    @contextmanager
    def partition(self, *side: Host) -> Iterator[None]:
        """Meanwhile these ordinary hosts reach only each other, and nobody is told."""
        self._core.ip(*(f"link set {host.link.port} master island" for host in side))
        try:
            yield
        finally:
            self._core.ip(*(f"link set {host.link.port} master bridge0" for host in side))
