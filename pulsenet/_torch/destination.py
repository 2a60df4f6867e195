"""Bring a model's tensors to a version, whichever they held before.

Nothing is written unless all of them fit.
"""

import secrets
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import UsageError
from pulsenet._format.control import Taker
from pulsenet._torch import names
from pulsenet._torch.batches import Batch, batches
from pulsenet._torch.conversions import Blend, Cut, convert, saved_form
from pulsenet._torch.fingerprints import Fingerprinter, Prints, kind_of
from pulsenet._torch.fit import Fit, Match, Offered, match
from pulsenet._torch.flat import stretch
from pulsenet._torch.scatter import beside
from pulsenet._torch.shards import is_sharded
from pulsenet._torch.weights import ADAPTER_FILE, has_adapter, transformers_model
from pulsenet._torch.writer import OpenDeltas, Targets, Writer

T = TypeVar("T")


class _Plan(NamedTuple):
    match: Match
    cuts: list[tuple[str, Cut | None]]  # For each target its tensor, and which part if not all.
    batches: list[Batch]
    blends: dict[Blend, dict[str, str]]  # The version's tensor for each name that a blend makes.


class Memory:
    """What one sync leaves for the next. It holds no weights, and keeps no tensor alive."""

    def __init__(self) -> None:
        self.id, self.fingerprinter = secrets.token_hex(8), Fingerprinter()
        self.state: bytes | None = None
        self.fingerprints: dict[str, Prints] = {}  # Of that state's segments, by kind.
        self._results: dict[str, tuple[object, object]] = {}

    def recall(self, what: str, grounds: object, work: Callable[[], T]) -> T:
        """The result of the work, which is done again only if its grounds have changed."""
        if what not in self._results or self._results[what][0] != grounds:
            self._results[what] = grounds, work()
        return cast(T, self._results[what][1])


class Destination:
    def __init__(self, weights: Any, memory: Memory) -> None:
        self._weights, self._memory = names.unwrapped(weights), memory
        self._all = names.named_tensors(self._weights)
        if sharded := [name for name, tensor in self._all.items() if is_sharded(tensor)]:
            raise UsageError(f"{sharded[0]!r} is sharded. Give a model that is whole.")
        self.taker = Taker(memory.id, memory.state, (*{*map(kind_of, self._all.values())},))
        self.is_touched = False

    @torch.inference_mode()  # It may write to tensors made in any mode.
    def load(
        self, folder: Folder, deltas: Sequence[OpenDeltas], fingerprints: Mapping[str, bytes]
    ) -> None:
        """Load a version, of which the node may have given deltas and fingerprints."""
        memory, manifest = self._memory, folder.manifest
        tensors, fit = self._fit(folder)
        ties, devices = names.ties_of(tensors), [each.device for each in tensors.values()]
        grounds = manifest.layout, fit.offered, fit.wanted, fit.may_narrow, ties, devices
        plan = memory.recall("plan", grounds, lambda: _plan(folder, fit, tensors, ties))
        plan.match.check_ties(manifest, fit.offered.files)
        known = {**memory.fingerprints} if memory.state == manifest.state else {}
        known |= {kind: [*array("Q", table)] for kind, table in fingerprints.items()}
        writer = Writer(folder, deltas, known, memory.fingerprinter, self._touch)
        for blend, givers in plan.blends.items():
            _load_blend(
                writer, folder, fit, {name: tensors[name] for name in blend.sources}, givers
            )
        writer.write(plan.batches, _targets(plan.cuts, tensors))
        memory.state, memory.fingerprints = manifest.state, writer.known
        fit.finish()

    def _fit(self, folder: Folder) -> tuple[names.Tensors, Fit]:
        """The tensors to fill, and how their own loader would pair them with the version's."""
        if ADAPTER_FILE in folder.files and has_adapter(self._weights):
            from pulsenet._torch import adapter

            return adapter.fit(self._weights, folder)
        if model := transformers_model(self._weights):
            from pulsenet._torch import loader

            return self._all, loader.fit(model, self._all, folder)
        kinds = [(name, each.shape, each.dtype) for name, each in self._all.items()]
        return self._all, self._memory.recall(
            "fit",
            (folder.manifest.layout, kinds),
            lambda: Fit(Offered.by(folder.manifest), saved_form(None, self._all)),
        )

    def _touch(self) -> None:
        self.is_touched = True


def _plan(folder: Folder, fit: Fit, tensors: names.Tensors, ties: dict[str, str]) -> _Plan:
    found, givers, cuts = match(fit, ties), [], list[tuple[str, Cut | None]]()
    blends: dict[Blend, dict[str, str]] = defaultdict(dict)
    for giver, takers in found.takers.items():
        for name in takers:
            if isinstance(origin := fit.wanted[name].origin, Cut):
                is_part = origin.box.slices() or origin.is_turned
                cuts.append((origin.source, origin if is_part else None))
                givers.append(giver)
            else:
                blends[origin][name] = giver
    targets = [tensors[source] for source, _ in cuts]  # A cut has its tensor's dtype and device.
    return _Plan(found, cuts, _batches(folder, fit, givers, targets), blends)


def _targets(cuts: list[tuple[str, Cut | None]], tensors: names.Tensors) -> Targets:
    return [cut.of(tensors[source]) if cut else tensors[source] for source, cut in cuts]


def _batches(folder: Folder, fit: Fit, givers: Sequence[str], targets: Targets) -> list[Batch]:
    """The batches in which each target takes the version's tensor that is named beside it."""
    numbers = defaultdict(list)
    for number, giver in enumerate(givers):
        numbers[giver].append(number)
    entries = (
        (segment, number)
        for segment in folder.manifest.layout.segments
        if segment.tensor and segment.file in fit.offered.files
        for number in numbers.get(segment.tensor.name, ())
    )
    return batches(entries, targets, wide=True)


def _load_blend(
    writer: Writer, folder: Folder, fit: Fit, tensors: names.Tensors, givers: dict[str, str]
) -> None:
    """Load tensors that the loader mixes. Converting their indices shows where each goes."""
    sizes = [1, *(tensor.numel() for tensor in tensors.values())]  # Index 0 is padding.
    _, *numbers = torch.arange(sum(sizes), device="cpu").split_with_sizes(sizes)
    numbered = zip(tensors.items(), numbers, strict=True)
    indices = convert(fit.model, {name: own.view(each.shape) for (name, each), own in numbered})
    if any(indices[name].dtype != torch.int64 for name in givers):
        raise UsageError(
            f"{next(iter(givers))!r} is computed as this model loads, so it cannot be synced. "
            "Load the folder that `pulsenet hold` gives."
        )
    flat = torch.cat([tensor.flatten().cpu() for tensor in tensors.values()])
    flat = torch.cat([flat.new_zeros(1), flat])
    staged = {name: flat[indices[name]] for name in givers}
    targets = [*staged.values()]
    writer.write(_batches(folder, fit, [*givers.values()], targets), targets)
    for name, each in staged.items():
        flat[indices[name]] = each
    for tensor, new in zip(tensors.values(), flat.split_with_sizes(sizes)[1:], strict=True):
        writer.overwrite([*stretch(tensor, 0, len(new))], beside(tensor, new))
