"""Run a scenario with a disk that is full or read-only from one mutation on, and then recovers."""

import errno
import os
from functools import partial

import trio

from pulsenet._errors import PulsenetError
from pulsenet_daemon.tasks import explained
from system.crashes.stage import PATIENCE, REST

ERRORS = {"full": errno.ENOSPC, "read-only": errno.EROFS}


class _Refusal:
    def __init__(self, code, allowed):
        self.code, self.allowed, self.has_begun = code, allowed, False
        self.words = os.strerror(code)

    def applies_to(self, mutation):
        return self.code == errno.EROFS or mutation.needs_space

    def __call__(self, mutation):
        self.allowed -= 1
        if self.allowed < 0 and self.applies_to(mutation):
            self.has_begun = True
            raise OSError(self.code, self.words, str(mutation.path))


def refusals(recording, kind, seed):
    numbers = recording.ahead_of(_Refusal(ERRORS[kind], 0).applies_to)
    return {number: partial(_check, recording, ERRORS[kind], number) for number in numbers}


def _check(recording, code, allowed):
    async def play(stage):
        stage.on_mutation = refusal = _Refusal(code, allowed)
        steps = list(stage.scenario.during)
        while steps and not refusal.has_begun:
            if await _succeeds(steps[0](stage), refusal):
                del steps[0]
        assert refusal.has_begun, "the run did not repeat its recording"
        if stage.victim:
            await _check_meanwhile(stage, refusal)
        elif code == errno.ENOSPC:  # No node starts on a read-only disk: it has to bind a socket.
            assert not stage.witness.past.handed_out, "a node that has a version cannot start"

        stage.on_mutation = lambda mutation: None
        await stage.converge()
        await _check_fault_clears(stage.victim)
        await stage.play(steps)
        await stage.publish()
        await stage.converge()
        await stage.check_sound()
        if code == errno.ENOSPC:  # What could not be removed goes at the next start.
            stage.check_no_leftovers()

    recording.perform(play)


async def _succeeds(step, refusal):
    try:
        with explained():
            await step
    except PulsenetError as error:
        assert refusal.words in str(error), f"the error does not say why: {error}"
        return False
    return True


async def _check_meanwhile(stage, refusal):
    await trio.sleep(REST)
    _check_keeps_and_says(stage, refusal)
    if stage.scenario.victim == "peer":
        await stage.publish()
        await trio.sleep(REST)
    else:
        assert not await _succeeds(stage.publish(), refusal), "a publish needs no disk"
        if stage.head:  # All that it has signed, it can serve.
            await stage.start("peer")
            await stage.cluster.expect(stage.nodes["peer"], stage.head, PATIENCE)
    _check_keeps_and_says(stage, refusal)


def _check_keeps_and_says(stage, refusal):
    status = stage.victim.status()
    if stage.witness.past.handed_out:
        assert status.path, "status has lost the last version"
        assert (stage.folder / "weights" / "current").exists(), "`current` is gone"
    if (status.version or 0) < stage.head:
        assert refusal.words in (status.reason or ""), (
            f"status says {status.state}: {status.reason}"
        )


async def _check_fault_clears(node):
    with trio.move_on_after(PATIENCE):
        await node.changes.until(lambda: node.status().state != "stuck")
    assert node.status().state != "stuck", f"it stays stuck: {node.status().reason}"
