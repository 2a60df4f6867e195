"""Open a run's checkpoints one after another, from disk or from a node's history."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from pulsenet._analysis.names import longest_series
from pulsenet._checkpoint.pickles import open_converted
from pulsenet._checkpoint.roles import is_weights, series_of
from pulsenet._checkpoint.selection import main_snapshot, select
from pulsenet._checkpoint.source import open_all
from pulsenet._client import versions
from pulsenet._client.connection import Client
from pulsenet._errors import NotKeptError, PulsenetError, UsageError
from pulsenet._format import control
from pulsenet._format.record import Record
from pulsenet._os.pool import Watch
from pulsenet._wording import listed

_INNER_MODELS = ".", "actor/huggingface"  # The second is verl's.

Note = Callable[[str], None]


class Opened(NamedTuple):
    name: str
    descriptors: Mapping[str, int]
    held: ExitStack  # Whoever takes it closes this.
    exact: bool = True  # False for a version from which a budget held changes back.


def from_disk(
    given: Sequence[Path], last: int | None, watch: Watch, note: Note
) -> Iterator[Opened]:
    paths = [path for each in given for path in _expanded(each, len(given) == 1, note)]
    paths = paths[-last:] if last else paths
    if len(paths) == 1 and paths[0].is_dir() and not _model_in(main_snapshot(paths[0])):
        raise UsageError(
            f"{paths[0]} has no numbered checkpoints directly in it. Give the folder that holds "
            "them, or two or more checkpoints in order."
        )
    selections = [select(main_snapshot(_model_in(path) or path)) for path in paths]
    if len(paths) == 1:
        raise UsageError(
            f"{paths[0]} is a single checkpoint, and a change takes two. Give two or more, "
            "or the folder that holds them, with a number in each one's name."
        )
    typed = [str(path) for path in given]
    if sorted(series := longest_series(typed)) == typed != series:  # As a shell expands `*`.
        note("The order given is alphabetical, and not numeric. Give their folder instead.")
    for name, selection in zip(_short_names(paths), selections, strict=True):
        held = ExitStack()
        opening = open_converted(selection.files, watch(f"Converting {name}"))
        yield Opened(name, held.enter_context(opening), held)


def from_node(client: Client, last: int, note: Note) -> Iterator[Opened]:
    """Open copies of the node's last versions. Holding them would make it drop its history."""
    records = client.call(control.GetLog(None, last), control.Log).records[::-1]
    if len(records) < 2:
        raise _too_few("a single version" if records else "no version")
    for gone in range(len(records) - 1):
        # One version may be kept long after those that followed it, as the first is.
        if pair := _exported_if_kept(client, records[gone : gone + 2]):
            break
    else:
        raise _too_few("no two versions in a row")
    if gone:
        note(f"The versions before {records[gone].version} are no longer kept in a row.")
    yield from pair
    yield from (_exported(client, record) for record in records[gone + 2 :])


def _too_few(had: str) -> PulsenetError:
    return PulsenetError(
        f"The node has {had}, and a change takes two. Wait for the next, or give checkpoints."
    )


def _exported_if_kept(client: Client, records: Sequence[Record]) -> list[Opened]:
    with ExitStack() as unless_all:
        found = []
        try:
            for record in records:
                found.append(opened := _exported(client, record))
                unless_all.enter_context(opened.held)
        except NotKeptError:
            return []
        unless_all.pop_all()
        return found


def _exported(client: Client, record: Record) -> Opened:
    """Export a version as open, unlinked files, which no crash can leave behind."""
    with tempfile.TemporaryDirectory(prefix="pulsenet-") as temporary:
        folder, held = Path(temporary), ExitStack()
        versions.export(client, folder, record.version, None)
        paths = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        descriptors = held.enter_context(open_all(paths))
        return Opened(f"version {record.version}", descriptors, held, record.exact)


def _expanded(path: Path, is_alone: bool, note: Note) -> list[Path]:
    """The checkpoints at a path: itself, or the numbered series inside it.

    A folder that has both stands for its series only if it is the only path given.
    """
    if not path.is_dir() or (path / "model_index.json").exists():
        return [path]
    if _has_weights(path) and not is_alone:
        return [path]
    inside = [each.name for each in path.iterdir() if _is_checkpoint(each)]
    if len(series := longest_series(inside)) < 2:
        is_only_one = len(inside) == 1 and not _has_weights(path)
        return [path / inside[0] if is_only_one else path]
    if others := set(inside) - set(series):
        note(f"Left out, as not numbered like the rest: {listed(others, most=5)}.")
    return [path / name for name in series]


def _is_checkpoint(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    return bool(_model_in(path)) or (is_weights(path.name) and not series_of(path.name))


def _model_in(path: Path) -> Path | None:
    return next(filter(_has_weights, (path / inner for inner in _INNER_MODELS)), None)


def _has_weights(folder: Path) -> bool:
    return any(is_weights(each.name) for each in folder.glob("*"))


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The paths without their common prefix and suffix."""
    parts = [Path(os.path.normpath(path.absolute())).parts for path in paths]
    while all(len(each) > 1 and each[0] == parts[0][0] for each in parts):
        parts = [each[1:] for each in parts]
    while all(len(each) > 1 and each[-1] == parts[0][-1] for each in parts):
        parts = [each[:-1] for each in parts]
    names = [str(Path(*each)) for each in parts]
    last = [each[-1] for each in parts]
    return last if len(set(last)) == len(set(names)) else names
