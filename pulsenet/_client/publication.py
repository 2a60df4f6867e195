"""Hand a checkpoint to the trainer's node, as open files."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pulsenet._checkpoint.pickles import open_converted
from pulsenet._checkpoint.selection import select
from pulsenet._client.connection import Client
from pulsenet._format import control
from pulsenet._format.budget import NO_BUDGET, Budget
from pulsenet._format.control import Progress
from pulsenet._format.record import Record, check_labels, check_step
from pulsenet._views.cast.rules import parse_dtype
from pulsenet._wording import listed


@dataclass(frozen=True, kw_only=True)
class Published:
    """A version that is signed, durable and announced."""

    version: int
    step: int | None
    hash: str
    changed: int  # Weights whose bits differ from the version before.
    total: int
    dense_bytes: int
    patch_bytes: int  # All that a peer one version behind must fetch.
    seconds: float
    exact: bool  # If not, a budget held some changes back.
    residual: int  # Weights that differ from the trainer's,
    residual_max: float  # by up to this.
    nonfinite: int  # Weights that became NaN or infinite.


def publish(
    client: Client,
    open_files: Callable[[], AbstractContextManager[Mapping[str, int]]],
    step: int | None,
    labels: Mapping[str, str],
    startup: float,
    dtype: str | None = None,
    budget: Budget = NO_BUDGET,
    fp32: frozenset[str] = frozenset(),
) -> Published:
    step, labels = check_step(step), check_labels(labels)
    with client.connect(startup) as connection:
        began = time.perf_counter()
        with open_files() as files:
            request = control.Publish(list(files), step, labels, dtype, budget, tuple(fp32))
            reply = client.ask(connection, request, control.Publication, None, [*files.values()])
    return published(reply.record, time.perf_counter() - began)


def publish_folder(
    client: Client,
    path: Path,
    step: int | None,
    labels: Mapping[str, str],
    dtype: object,
    budget: Budget,
    startup: float,
    include: Sequence[str],
    left_out: list[str] | None = None,
) -> Published:
    """Publish a checkpoint on disk. Files that stay behind go into `left_out`, or into a note."""
    cast, selection = parse_dtype(dtype), select(path, include)
    open_files = partial(
        open_converted,
        selection.files,
        lambda done, total: client.show_progress(Progress("Converting", done, total)),
    )
    done = publish(client, open_files, step, labels, startup, cast, budget)
    if left_out is not None:
        left_out += selection.left_out
    elif selection.left_out:
        names = listed([*map(repr, selection.left_out)])
        client.show_note(f"Left out, as no loader reads them: {names}. `include` sends them.")
    return done


def published(record: Record, seconds: float) -> Published:
    return Published(
        version=record.version,
        step=record.step,
        hash=record.state.hex(),
        changed=record.changed,
        total=record.total,
        dense_bytes=record.dense_bytes,
        patch_bytes=record.patch_bytes,
        seconds=seconds,
        exact=record.exact,
        residual=record.residual,
        residual_max=record.residual_max,
        nonfinite=record.nonfinite,
    )
