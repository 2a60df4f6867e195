"""Publish the checkpoints that a trainer leaves in a folder.

It polls, because the folder is often on a network file system, which tells of no changes.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial

import trio

from pulsenet._errors import PulsenetError
from pulsenet._format.control import Publication, sendable
from pulsenet._format.layout import Layout
from pulsenet._store.replica import Replica
from pulsenet._views.source import SourceView
from pulsenet_daemon.tasks import Activity, Backoff, explained
from pulsenet_daemon.trainer.watch import readiness
from pulsenet_daemon.trainer.watch.readiness import Mark, Patience, Sighting
from pulsenet_daemon.trainer.watch.survey import Look, Survey, step_of

log = logging.getLogger("pulsenet.node")

Turn = Callable[[], AbstractAsyncContextManager[None]]
Publish = Callable[[SourceView, int | None, Mapping[str, str]], Awaitable[Publication]]

_POLL_SECONDS = 0.5
_LOOKING_SHARE = 0.1  # Of the time, however many folders there are.
_STALLED_SECONDS = 60  # After which a checkpoint that seems half written is reported.
_OTHER_NAME = " A subfolder is watched only if it is named checkpoint-N, step_N or global_step_N."
_OTHER_USER = " Trainers often save weights with mode 0600: run the node as the trainer's user."


@dataclass
class _Candidate:
    """A new checkpoint, for as long as it stays as it is."""

    look: Look
    since: float
    patience: Patience = field(default_factory=lambda: Patience(0))
    failure: str | None = None
    retries: Backoff = field(default_factory=lambda: Backoff(first=2, longest=300))

    @property
    def quiet_seconds(self) -> float:
        return trio.current_time() - self.since

    @property
    def is_ready(self) -> bool:
        return self.quiet_seconds >= self.patience.seconds and self.retries.is_due

    @property
    def fault(self) -> str | None:
        """Why it is not published, once a trainer that is only slow has had some time."""
        if self.failure and self.quiet_seconds >= readiness.SUSPECT_SECONDS:
            return self.failure
        return self.patience.objection if self.quiet_seconds >= _STALLED_SECONDS else None

    def fail(self, error: PulsenetError) -> None:
        advice = _OTHER_USER if isinstance(error.__cause__, PermissionError) else ""
        if self.look.sighting.step is None and not self.look.sighting.weights:
            advice = advice or _OTHER_NAME
        self.failure = f"{error}{advice}"
        self.retries.next_pause()


class Watcher:
    def __init__(
        self,
        survey: Survey,
        replica: Replica,
        turn: Turn,
        offer: Publish,
        on_fault: Callable[[str | None], None],
    ) -> None:
        self._survey, self._folder, self._replica = survey, survey.folder, replica
        self._turn, self._offer, self._on_fault = turn, offer, on_fault
        self._seen: list[Sighting] = []
        self._candidates: list[_Candidate] = []  # The newest first.
        self._taken: Sighting | None = None
        self._mark: Mark | None = None
        self._marked_at = 0  # The head that the mark was read from.
        self._pause = _POLL_SECONDS
        self._faults: list[str] = []
        self._notes: list[str] = []

    async def run(self) -> None:
        absent = "" if self._folder.exists() else ", which does not exist yet,"
        log.info("%s", sendable(f"{self._folder}{absent} is watched for checkpoints."))
        while True:
            try:
                with explained():
                    await self._step()
                faults = [_unpublished(each) for each in self._candidates if each.fault]
            except PulsenetError as error:
                faults = [f"Nothing in {self._folder} can be published. {error}"]
            self._report([*map(sendable, faults)])
            await trio.sleep(self._pause)

    @property
    def _last_layout(self) -> Layout | None:
        return copy.folder.manifest.layout if (copy := self._replica.copy) else None

    async def _step(self) -> None:
        await self._look()
        if not any(each.is_ready for each in self._candidates):
            return
        try:
            with explained():
                async with self._turn():
                    await self._look()  # The turn may have been long in coming.
                    for candidate in self._candidates:
                        if candidate.is_ready and await self._try(candidate):
                            break
        except PulsenetError as error:
            for candidate in self._candidates:
                candidate.fail(error)
        await self._look()

    async def _look(self) -> None:
        chain, last = self._replica.store.chain, self._last_layout
        if (head := chain.head_version) != self._marked_at:
            self._mark = await trio.to_thread.run_sync(
                lambda: readiness.mark_of(chain.everything())
            )
            self._marked_at = head
        began = time.monotonic()
        # A network file system may hang, and must not hold a stop up. libp2p's trio stubs are old.
        looks = await trio.to_thread.run_sync(self._survey.looks, abandon_on_cancel=True)  # type: ignore[call-arg]
        self._pause = max(_POLL_SECONDS, (time.monotonic() - began) / _LOOKING_SHARE)
        self._seen = [look.sighting for look in looks]
        published = {file.name for file in last.files} if last else ()
        known, self._candidates = {each.look.path: each for each in self._candidates}, []
        for look in sorted(looks, key=lambda look: look.sighting.order, reverse=True):
            if readiness.is_new(look.sighting, self._mark):
                candidate = known.get(look.path)
                if not candidate or candidate.look != look:
                    candidate = _Candidate(look, trio.current_time())
                candidate.patience = readiness.patience(
                    look.sighting,
                    self._seen,
                    self._taken,
                    self._mark,
                    self._survey.supplied(look),
                    published,
                )
                self._candidates.append(candidate)

    async def _try(self, candidate: _Candidate) -> bool:
        look = candidate.look
        mark = readiness.mark_after(look.sighting, self._seen, self._mark)
        try:
            with explained(), ExitStack() as held:
                step = await trio.to_thread.run_sync(step_of, look)
                opening = partial(self._survey.open, look, self._last_layout, held)
                source = await Activity().run("Opening", opening)
                done = await self._offer(source, step, {readiness.LABEL: mark.label})
        except PulsenetError as error:
            candidate.fail(error)
            return False
        log.info("Version %d is %s.", done.record.version, sendable(str(look.path)))
        for note in done.notes:
            if note not in self._notes:
                log.info("%s", note)
        self._taken, self._notes = look.sighting, done.notes
        return True

    def _report(self, faults: list[str]) -> None:
        for fault in faults:
            if fault not in self._faults:
                log.warning("%s", fault)
        if faults != self._faults:
            self._faults = faults
            self._on_fault(next(iter(faults), None))


def _unpublished(candidate: _Candidate) -> str:
    return f"{candidate.look.path} is not published. {candidate.fault}"
