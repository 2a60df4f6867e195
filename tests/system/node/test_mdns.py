"""What a node announces and takes from mDNS. The responder is a stand-in: nothing is multicast."""

import pytest
import trio
import zeroconf

from pulsenet._format.wire import Contact
from pulsenet_daemon.mesh import mdns


@pytest.fixture
def services(monkeypatch):
    services, handlers = {}, []

    class Responder:
        def register_service(self, service):
            services[service.name] = service
            for handle in handlers:
                for name in list(services):
                    handle(zeroconf=self, service_type=service.type, name=name, state_change=None)

        def get_service_info(self, _, name):
            return zeroconf.ServiceInfo(services[name].type, name, properties=services[name].text)

        def close(self):
            pass

    def browse(_, __, **keywords):
        handlers.extend(keywords["handlers"])

    monkeypatch.setattr(zeroconf, "Zeroconf", Responder)
    monkeypatch.setattr(zeroconf, "ServiceBrowser", browse)
    return services


async def test_members_of_one_channel_find_each_other_and_no_others(services, nursery):
    channels = {"a": b"1" * 32, "b": b"1" * 32, "c": b"2" * 32}
    contacts = {n: Contact(n, "inference", (f"/ip4/192.0.2.1/tcp/1/p2p/{n}",)) for n in channels}
    found = {name: set() for name in channels}
    with trio.fail_after(30):
        for count, (name, channel) in enumerate(channels.items(), 1):
            nursery.start_soon(mdns.run, channel, contacts[name], found[name].update)
            while len(services) < count:
                await trio.sleep(0.01)
        while not (found["a"] and found["b"]):
            await trio.sleep(0.01)
    assert found == {"a": {contacts["b"]}, "b": {contacts["a"]}, "c": set()}
    assert all(channels["a"].hex()[:8].encode() not in each.text for each in services.values())


async def test_a_host_without_multicast_goes_on_and_says_so(monkeypatch, caplog):
    def fail():
        raise OSError("No such device")

    monkeypatch.setattr(zeroconf, "Zeroconf", fail)
    await mdns.run(b"1" * 32, Contact("a", "inference", ()), print)
    assert "mDNS does not work here" in caplog.text
