import re

import pytest

from pulsenet_daemon.status.state import Facts, condition

CURRENT = {"is_trainer": False, "head": 5, "version": 5, "neighbours": 1, "found_no_route": True}
NEW, ALONE, IDLE = {"head": None, "version": None}, {"neighbours": 0}, {"idle_seconds": 10}
BEHIND = IDLE | {"version": 2}
NOTHING = condition(Facts(is_trainer=True, head=None, version=None))[1]


@pytest.mark.parametrize(
    ("facts", "state", "reason"),
    [
        ({}, "current", None),
        (IDLE, "current", None),
        (ALONE, "current", "^No other node is in touch. "),
        (ALONE | {"is_trainer": True}, "current", None),
        (NEW, "waiting", "^No node in touch knows of a version"),
        (NEW | {"trainer_says": NOTHING}, "waiting", "Nothing is published"),
        (NEW | ALONE | {"unheard": "a"}, "waiting", "^a is linked"),
        (BEHIND | {"unheard": "a", "last_linked": 2}, "syncing", "^a is linked"),
        (BEHIND | {"holder": "a"}, "syncing", "^a offers version 5"),
        (BEHIND | {"holder": "a", "idle_seconds": 60}, "stuck", "^a offers version 5"),
        (BEHIND | {"holder": "a", "last_linked": 2}, "stuck", "^No node in touch has the records"),
        (BEHIND | {"found_no_route": False, "last_linked": 4}, "syncing", "version 5 is slow"),
        (IDLE | {"version": None, "position": 6}, "stuck", "^The record of version 6 is lost"),
        ({"version": 2, "cut_short": 3}, "syncing", "^Version 3 stopped being offered"),
        ({"trainer": "lost", "is_trainer_linked": True}, "current", "^The trainer is linked"),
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
