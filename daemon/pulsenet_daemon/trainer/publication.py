"""What the trainer's node publishes: a checkpoint, given or watched, its base, and a rollback."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import trio

from pulsenet._checkpoint.source import Source
from pulsenet._errors import PulsenetError
from pulsenet._format import control
from pulsenet._format.budget import NO_BUDGET, Budget
from pulsenet._format.record import check_labels
from pulsenet._os.pool import OnProgress
from pulsenet._store.publication import Offer
from pulsenet._store.retention.space import NoRoomError
from pulsenet._views.budget.view import glob_hints
from pulsenet._views.cast.rules import parse_dtype
from pulsenet._views.cast.source import open_checkpoint, source_of
from pulsenet_daemon.api.locator import held_version
from pulsenet_daemon.node import Node
from pulsenet_daemon.tasks import Activity, Backoff, explained
from pulsenet_daemon.trainer import recovery
from pulsenet_daemon.trainer.handover import keep_members
from pulsenet_daemon.trainer.notes import casting_hints
from pulsenet_daemon.trainer.signer import sign, sign_again
from pulsenet_daemon.trainer.watch.watcher import Watcher

log = logging.getLogger("pulsenet.node")


async def publish(
    node: Node, secret: bytes, request: control.Publish, descriptors: Mapping[str, int]
) -> control.Publication:
    dtype = parse_dtype(request.dtype)
    async with _turn(node, secret):
        source = await trio.to_thread.run_sync(
            source_of, {**node.metadata_files, **descriptors}, dtype
        )
        return await _publish(
            node, secret, dtype, source, request.step, request.labels, request.budget
        )


async def rollback(node: Node, secret: bytes, version: int, held: ExitStack) -> control.Publication:
    async with node.publishing:
        await _prepare(node, secret)
        if version > (head := node.replica.store.chain.head_version):
            raise PulsenetError(
                f"There is no version {version} to go back to. "
                + (f"The newest is {head}." if head else "Nothing is published yet.")
            )
        located = await held_version(node, control.Locate(version, None, patient=False), held)
        try:
            return await sign_again(node, secret, *located)
        except NoRoomError as error:
            raise PulsenetError(
                f"A rollback needs room for a third copy. {error.remedy}"
            ) from error


async def run(node: Node, secret: bytes) -> None:
    """What the trainer's node does unasked."""
    if node.settings.base and node.replica.store.chain.highest:
        log.info(
            "A version is published already, so --base only supplies files such as the config."
        )
    backoff = Backoff(first=1, longest=60)
    async with trio.open_nursery() as nursery:
        if key_file := node.settings.key_file:
            nursery.start_soon(keep_members, node, key_file)
        await _attempt(node, secret, is_due=False)
        if folder := node.settings.watch:
            offer = partial(_publish, node, secret, node.settings.dtype)
            nursery.start_soon(Watcher(node, folder, partial(_turn, node, secret), offer).run)
        while node.settings.recover:
            await recovery.until_due(node)
            await _attempt(node, secret, is_due=True)
            await trio.sleep(backoff.next_pause())


@asynccontextmanager
async def _turn(node: Node, secret: bytes) -> AsyncIterator[None]:
    await recovery.until_recovered(node)
    async with node.publishing:
        await _prepare(node, secret)
        yield


async def _attempt(node: Node, secret: bytes, is_due: bool) -> None:
    async with node.publishing:
        try:
            with explained():
                if is_due and node.authority.should_recover:
                    await recovery.recover(node, secret)
                await _prepare(node, secret)
        except PulsenetError as error:
            log.error("Nothing is published, and the next publish will try again: %s", error)


async def _prepare(node: Node, secret: bytes) -> None:
    """A trainer that takes a channel over must not put the base over newer weights."""
    await recovery.settle(node, secret)
    if (base := node.settings.base) and node.authority.is_new:
        dtype = parse_dtype(node.settings.dtype)
        with ExitStack() as held:

            def open_base(on_progress: OnProgress) -> Source:
                return held.enter_context(open_checkpoint(base, dtype, on_progress))

            source = await Activity().run("Converting", open_base)
            await _publish(node, secret, dtype, source, None, {})


async def _publish(
    node: Node,
    secret: bytes,
    dtype: str | None,
    source: Source,
    step: int | None,
    labels: Mapping[str, str],
    budget: Budget = NO_BUDGET,
) -> control.Publication:
    if not source.layout.tensors:
        raise PulsenetError("The checkpoint has no tensors. Save the model again.")
    budget = budget.over(node.settings.budget)
    offer = Offer(source, step, check_labels(labels), None, node.settings.refuse_nonfinite, budget)
    done = await sign(node, secret, offer)
    hints = [] if dtype else casting_hints(done.record, source.layout)
    hints += glob_hints(budget, source.layout)
    return control.Publication(done.record, done.notes + hints)
