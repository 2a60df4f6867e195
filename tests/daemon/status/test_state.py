import re

import pytest

from pulsenet_daemon.status.state import Facts, condition

CURRENT = {"is_trainer": False, "head": 5, "version": 5, "neighbours": 1}
NEW, ALONE, IDLE = {"head": None, "version": None}, {"neighbours": 0}, {"idle_seconds": 10}


@pytest.mark.parametrize(
    ("facts", "state", "reason"),
    [
        ({}, "current", None),
        (IDLE, "current", None),
        (ALONE, "current", "^No other node is in touch. "),
        (ALONE | {"is_trainer": True}, "current", None),
        (NEW, "waiting", "Nothing is published"),
        (NEW | ALONE | {"is_trainer": True}, "waiting", "Nothing is published"),
        (NEW | ALONE | {"dial_error": "refused"}, "waiting", r"in touch \(refused\).*--peer"),
        ({"version": None}, "syncing", None),
        ({"version": 4, "idle_seconds": 9.9}, "syncing", None),
        ({"version": 4} | ALONE, "syncing", "No other node"),
        ({"version": 4} | IDLE, "stuck", "^No node in touch has what version 5 needs"),
        ({"version": 4} | IDLE | ALONE, "stuck", "^No other node"),
        ({"version": 2, "last_linked": 2} | IDLE, "stuck", "^No node in touch has the records"),
        ({"trainer": "lost"}, "current", "^The trainer has gone silent"),
        (ALONE | {"trainer": "stopped"}, "current", "^The trainer has been stopped"),
        (NEW | {"is_trainer": True, "is_taken_over": True}, "waiting", "taken over.*--peer"),
        ({"damaged": True, "fault": "Full."}, "stuck", "^Version 5 is damaged here. Full.$"),
        ({"damaged": True}, "repairing", "Version 5 was damaged"),
        ({"damaged": True} | IDLE, "stuck", "^Version 5 is damaged here. No node in touch"),
        ({"fault": "The disk is full."}, "stuck", "^The disk is full.$"),
        (NEW | {"fault": "It forked."}, "stuck", "^It forked.$"),
    ],
    ids=str,
)
def test_each_situation_has_its_state_and_says_why(facts, state, reason):
    found, why = condition(Facts(**CURRENT | facts))
    assert found == state
    assert re.search(reason, why) if reason else why is None
