"""Hand a checkpoint to the trainer's node, as open files."""

import secrets
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pulsenet._checkpoint.pickles import open_converted
from pulsenet._checkpoint.selection import select
from pulsenet._client.connection import RESTART_SECONDS, Client
from pulsenet._client.waits import Deadline, insist, persist
from pulsenet._errors import NoNodeError, PulsenetError, WaitTimeoutError
from pulsenet._format import control
from pulsenet._format.budget import NO_BUDGET, Budget
from pulsenet._format.control import Progress
from pulsenet._format.record import REQUEST_ID_BYTES, Record, check_labels, check_step
from pulsenet._views.cast.rules import parse_dtype
from pulsenet._wording import listed

_TRIES = 30  # It may be the publish that kills the node, as by taking too much memory.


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
    """Make exactly one version, even if the node restarts. Each try calls `open_files`."""
    step, labels = check_step(step), check_labels(labels)
    tries = _TRIES if _knows_repeats(client, startup) else 1
    request_id, is_repeat, began = secrets.token_bytes(REQUEST_ID_BYTES), False, time.perf_counter()

    def ask(connection: socket.socket) -> Record:
        nonlocal is_repeat
        with open_files() as files:
            names = [name for name in files if name != control.CHANGESET]
            options = step, labels, dtype, budget, tuple(fp32), request_id, is_repeat
            request = control.Publish(names, *options, has_changeset=control.CHANGESET in files)
            descriptors = [files[name] for name in request.descriptors]
            is_repeat = True
            try:
                reply = client.ask(connection, request, control.Publication, None, descriptors)
            except WaitTimeoutError as error:
                raise WaitTimeoutError(
                    f"{error} `pulsenet log` then shows whether the version was made."
                ) from None
        return reply.record

    record = persist(client, Deadline(None), ask, RESTART_SECONDS, tries)
    return published(record, time.perf_counter() - began)


def _knows_repeats(client: Client, startup: float) -> bool:
    """Whether the node tells a repeated request from a new one. Those that know pings do."""
    try:
        insist(client, control.Ping(), control.Pong, startup)
    except (NoNodeError, WaitTimeoutError):
        raise
    except PulsenetError:
        return False
    return True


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

    def show(done: int, total: int) -> None:
        client.show_progress(Progress("Converting", done, total))

    with ExitStack() as held:
        # Every try sends the same open files, whatever has become of the folder.
        opened = cache(lambda: held.enter_context(open_converted(selection.files, show)))
        done = publish(client, lambda: nullcontext(opened()), step, labels, startup, cast, budget)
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
