"""Find members on the local network by multicast DNS, for a node that is started with `--mdns`.

What it finds is only an address to try: admission is the same as for any other.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

import trio
import zeroconf

from pulsenet._format import limits
from pulsenet._format.hashing import digest
from pulsenet._format.wire import Contact

log = logging.getLogger("pulsenet.network")

_SERVICE = "_pulsenet._tcp.local."
_TEXT_BYTES = 250  # DNS takes 255 for a key and its value.


async def run(channel: bytes, own: Contact, on_found: Callable[[list[Contact]], None]) -> None:
    tag = digest(b"pulsenet mdns\0" + channel)[:8].hex()  # So that the channel is not given away.
    token = trio.lowlevel.current_trio_token()

    def on_change(zeroconf: zeroconf.Zeroconf, name: str, **_: object) -> None:
        found = zeroconf.get_service_info(_SERVICE, name)
        if found and (contact := _contact(found.decoded_properties, tag)) and contact.id != own.id:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(on_found, [contact])

    try:
        responder = await trio.to_thread.run_sync(zeroconf.Zeroconf)
        try:
            zeroconf.ServiceBrowser(responder, _SERVICE, handlers=[on_change])
            await trio.to_thread.run_sync(responder.register_service, _service(own, tag))
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(responder.close)
    except (OSError, RuntimeError, zeroconf.Error) as error:
        log.warning("mDNS does not work here (%r). Members are found without it.", error)


def _service(own: Contact, tag: str) -> zeroconf.ServiceInfo:
    addresses = [address for address in own.addresses if len(address) <= _TEXT_BYTES]
    texts = {"channel": tag} | {f"a{number}": each for number, each in enumerate(addresses)}
    # A browser takes a service as whole only once it has an IP address. Ours go by the texts.
    return zeroconf.ServiceInfo(
        _SERVICE, f"{own.id}.{_SERVICE}", port=0, properties=texts, parsed_addresses=["127.0.0.1"]
    )


def _contact(texts: dict[str, str | None], tag: str) -> Contact | None:
    addresses = tuple(filter(None, (texts.get(f"a{n}") for n in range(limits.ADDRESSES))))
    peer_id = addresses[0].rpartition("/")[2] if addresses else ""
    is_sound = texts.get("channel") == tag and 0 < len(peer_id) <= limits.NAME_LENGTH
    return Contact(peer_id, "inference", addresses) if is_sound else None
