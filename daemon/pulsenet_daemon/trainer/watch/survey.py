"""Look at the checkpoints in a watched folder, and open one as it was seen. They are only read."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from pulsenet._checkpoint.absences import Architecture, missing
from pulsenet._checkpoint.pickles import INDEX, converted
from pulsenet._checkpoint.roles import is_metadata_file, is_weights, series_of
from pulsenet._checkpoint.selection import choose, select, way_to_weights
from pulsenet._checkpoint.source import open_all
from pulsenet._errors import PulsenetError, UsageError
from pulsenet._format import limits
from pulsenet._format.layout import Layout
from pulsenet._format.record import check_step
from pulsenet._os import files, open_files
from pulsenet._os.pool import OnProgress
from pulsenet._os.stamp import Stamp, is_written_since, stamp_of
from pulsenet._views.base import Base
from pulsenet._views.cast.rules import parse_dtype
from pulsenet._views.source import SourceView
from pulsenet._wording import listed
from pulsenet_daemon.trainer.watch.readiness import VOUCH, Sighting

_NUMBERED = re.compile(r"(checkpoint|(global[-_]?)?step)[-_]?(?P<step>[0-9]{1,18})")
_TRAINER_STATE = "trainer_state.json"
_MARKERS = _TRAINER_STATE, "STABLE"
_VERL_ACTOR, _VERL_MODEL = "actor", "huggingface"


class Look(NamedTuple):
    path: Path
    sighting: Sighting
    stamps: dict[str, Stamp]


class Survey(NamedTuple):
    """A watched folder, and how its checkpoints are published."""

    folder: Path
    include: Sequence[str] = ()
    dtype: str | None = None
    base: Base | None = None

    def looks(self) -> list[Look]:
        """The numbered folders inside, or for want of any the folder itself."""
        try:
            found = [(path, _NUMBERED.fullmatch(path.name)) for path in self.folder.iterdir()]
        except FileNotFoundError:
            return []
        numbered = {path: int(name["step"]) for path, name in found if name and path.is_dir()}
        looks = (_look(at, numbered.get(at), self.include) for at in numbered or [self.folder])
        return [*filter(None, looks)]

    def supplied(self, look: Look) -> Iterable[str]:
        return self.base.files_for(look.sighting.names) if self.base else ()

    def open(
        self, look: Look, last: Layout | None, held: ExitStack, on_progress: OnProgress
    ) -> SourceView:
        """Open a checkpoint as it was seen. From then on it may be rotated away."""
        descriptors = held.enter_context(open_all(select(look.path, self.include).files))
        if descriptors.keys() != look.sighting.names:
            raise _still_written(look.path.name)
        if not look.sighting.is_sealed:
            _check_closed(descriptors)
        usable = held.enter_context(converted(descriptors, on_progress))
        view = SourceView(usable, parse_dtype(self.dtype), self.base)
        for name, descriptor in descriptors.items():  # From here on, the view notices any change.
            if is_written_since(look.stamps[name], descriptor):
                raise _still_written(name)
        if not look.sighting.is_vouched:
            _check_has_all(view, [last, self.base.source.layout if self.base else None])
        return view


def step_of(look: Look) -> int | None:
    sighting, state = look.sighting, look.stamps.get(_TRAINER_STATE)
    if sighting.step is None and state and state.mtime >= sighting.saved:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError, UsageError):
            text = files.read_file(look.path / _TRAINER_STATE, limits.HEADER_BYTES)
            return check_step(json.loads(text)["global_step"])
    return sighting.step


def _look(path: Path, step: int | None, include: Sequence[str]) -> Look | None:
    """A look at one folder, or None if it is empty or gone."""
    names: list[str] = []
    try:
        saved = path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
    try:
        if (path / _VERL_ACTOR / _VERL_MODEL).is_dir():
            path = path / _VERL_ACTOR / _VERL_MODEL
        chosen, left_out = choose(path, include, whole=False, pickled=True)
        if not chosen and not left_out:
            return None
        if step is None and not any(map(is_weights, chosen)) and not way_to_weights(path, left_out):
            return None  # A run writes logs long before its first checkpoint.
        # A folder that is written over may also hold logs, which never rest.
        others = [name for name in left_out if step is not None or name.endswith((".pt", ".bin"))]
        stamps = dict(_stamps(path, [*chosen, *_MARKERS, *others]))
        names = [name for name in chosen if name in stamps]
    except FileNotFoundError:
        return None
    except (OSError, PulsenetError):  # Opening it says what is wrong.
        stamps = {}
    return Look(path, _sighting(step, sorted(names), stamps, saved), stamps)


def _sighting(
    step: int | None, names: list[str], stamps: Mapping[str, Stamp], folder: int
) -> Sighting:
    weights = [name for name in names if is_weights(name)]
    series = next(filter(None, map(series_of, weights)), None)
    indexes = [name for name in names if name.endswith(INDEX) and not is_metadata_file(name)]
    markers = [stamps[name] for name in _MARKERS if name in stamps]
    marker = max(markers, key=lambda stamp: stamp.mtime, default=None)
    return Sighting(
        step=step,
        names=frozenset(names),
        weights={name: stamps[name].mtime for name in weights},
        shards=tuple(
            stamps[name].mtime for name in weights if series and series_of(name) == series
        ),
        index=max((stamps[name].mtime for name in indexes), default=None),
        marker=marker.mtime if marker else None,
        is_sealed=marker is not None
        and all(
            stamps[name].mtime <= marker.mtime and stamps[name].ctime <= marker.ctime
            for name in names
        ),
        otherwise=0 if weights else max((each.mtime for each in stamps.values()), default=folder),
    )


def _stamps(folder: Path, names: list[str]) -> Iterator[tuple[str, Stamp]]:
    for name in names:
        with suppress(FileNotFoundError):
            yield name, stamp_of((folder / name).stat())


def _check_has_all(view: SourceView, earlier: Iterable[Layout | None]) -> None:
    """Raise if tensors are missing. Another rank may be late with them, by any length of time."""
    model = Architecture.read(view.text)
    for layout in filter(None, earlier):
        if names := missing(layout, view.saved, model):
            raise PulsenetError(
                f"It lacks {listed(names, most=2)}, which the model had, so it seems half "
                f"written. {VOUCH}"
            )


def _check_closed(descriptors: Mapping[str, int]) -> None:
    """Raise if a file is unfinished. A writer may pause at its full size, or inside a config."""
    for name, descriptor in descriptors.items():
        if open_files.has_writer(descriptor):
            raise _still_written(name)
        if name.endswith(".json") and (size := os.fstat(descriptor).st_size) < limits.HEADER_BYTES:
            try:
                json.loads(files.read_at(descriptor, 0, size))
            except (ValueError, RecursionError) as error:
                raise PulsenetError(
                    f"{name} is not valid JSON. Wait until it is written in full, or save it again."
                ) from error


def _still_written(name: str) -> PulsenetError:
    return PulsenetError(f"{name} is still being written. It is taken once that has ended.")
