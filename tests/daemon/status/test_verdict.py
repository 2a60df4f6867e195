import pytest

from daemon.status.samples import peer, status
from pulsenet._format.control import OUT_OF_TOUCH
from pulsenet_daemon.status.verdict import verdict

UNSERVED = peer("slow", has_engine=True, serving=8, state="syncing")
LOST = peer("gone", reason="It is out of touch.")


@pytest.mark.parametrize(
    ("node", "level", "words"),
    [
        (status(peer("a"), peer("b")), "ok", "All 2 inference hosts have version 9, the newest."),
        (status(peer(), role="inference"), "ok", "All 2 inference hosts have"),
        (status(peer(), peer("r", 3, role="relay")), "ok", "The one inference host has"),
        (status(), "behind", "No inference host is in touch."),
        (status(peer("a"), peer("b", 8)), "behind", "1 of 2 inference hosts lacks version 9"),
        (status(peer("a", None), UNSERVED), "behind", "2 of 2 inference hosts lack version 9"),
        (status(peer("dead", 8, reason=OUT_OF_TOUCH)), "trouble", "1 member needs attention."),
        (status(peer(), LOST), "trouble", "1 member needs attention."),
        (status(peer(), peer("r", role="relay", state="stuck")), "trouble", "needs attention"),
        (status(peer(), state="stuck", version=7), "trouble", "version 7. The newest is 9."),
        (status(peer(), state="syncing", version=7), "behind", "syncing to version 9."),
        (status(peer(), state="repairing"), "behind", "repairing version 9."),
        (status(state="waiting", version=None, head=None), "behind", "waiting for its first"),
        (status(peer(), reason="The trainer is silent."), "trouble", "may not be the newest"),
    ],
)
def test_the_verdict_is_ok_only_if_every_host_has_the_newest_version(node, level, words):
    assert verdict(node).level == level
    assert words in verdict(node).text
