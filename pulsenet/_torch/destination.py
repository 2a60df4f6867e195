"""Bring a model's tensors to a version, whichever they held before.

Nothing is written unless all of them fit.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from pulsenet._checkpoint.folder import Folder
from pulsenet._errors import UsageError
from pulsenet._format import limits
from pulsenet._format.layout import Segment
from pulsenet._os.pool import for_each, scratch, unwatched
from pulsenet._torch import names
from pulsenet._torch.conversions import Blend, Cut, convert, saved_form
from pulsenet._torch.fit import Fit, Offered, match
from pulsenet._torch.flat import stretch
from pulsenet._torch.shards import is_sharded
from pulsenet._torch.weights import ADAPTER_FILE, has_adapter, transformers_model
from pulsenet._torch.writer import Writer, write_afresh

Targets = dict[str, list[torch.Tensor]]  # By the name of the version's tensor that they take.
_Batch = list[tuple[Segment, torch.Tensor]]  # Each segment with a tensor that it is a part of.


class Destination:
    def __init__(self, weights: Any, writer: Writer) -> None:
        self._weights, self._writer = names.unwrapped(weights), writer
        self._all = names.named_tensors(self._weights)
        if sharded := [name for name, tensor in self._all.items() if is_sharded(tensor)]:
            raise UsageError(f"{sharded[0]!r} is sharded. Give a model that is whole.")
        self.is_touched = False

    @torch.inference_mode()  # It may write to tensors made in any mode.
    def load(self, folder: Folder) -> None:
        tensors, fit = self._fit(folder)
        cuts: Targets = defaultdict(list)
        blends: dict[Blend, dict[str, str]] = defaultdict(dict)
        for giver, takers in match(fit, tensors, folder.manifest).items():
            for name in takers:
                if isinstance(origin := fit.wanted[name].origin, Cut):
                    cuts[giver].append(origin.of(tensors[origin.source]))
                else:
                    blends[origin][name] = giver
        for blend, givers in blends.items():
            self._load_blend(folder, fit, {name: tensors[name] for name in blend.sources}, givers)
        self._load(folder, fit, cuts)
        fit.finish()

    def _fit(self, folder: Folder) -> tuple[names.Tensors, Fit]:
        """The tensors to fill, and how their own loader would pair them with the version's."""
        if ADAPTER_FILE in folder.files and has_adapter(self._weights):
            from pulsenet._torch import adapter

            return adapter.fit(self._weights, folder)
        if model := transformers_model(self._weights):
            from pulsenet._torch import loader

            return self._all, loader.fit(model, self._all, folder)
        return self._all, Fit(Offered.by(folder.manifest), saved_form(None, self._all))

    def _load(self, folder: Folder, fit: Fit, targets: Targets) -> None:
        def load_batch(span: Segment) -> None:
            assert span.dtype
            dtype, buffer = names.DTYPES[span.dtype], scratch(span.size)
            pieces: list[torch.Tensor] = []
            filled, width = 0, dtype.itemsize
            with torch.inference_mode():
                for segment, target in batches[span.number]:
                    folder.read_checked(segment, buffer[filled : filled + segment.size])
                    filled += segment.size
                    start = segment.part * limits.SEGMENT_BYTES // width
                    pieces += stretch(target, start, start + segment.size // width)
                values = torch.frombuffer(buffer, dtype=torch.uint8).view(dtype)
                self._writer.write(pieces, values, span.number, self._touch)

        segments = folder.manifest.layout.segments
        batches = _batches((each for each in segments if each.file in fit.offered.files), targets)
        spans = [  # To `for_each`, a batch is one segment.
            batch[0][0]._replace(number=number, size=sum(each.size for each, _ in batch))
            for number, batch in enumerate(batches)
        ]
        self._synchronize()
        for_each(spans, load_batch, unwatched)
        self._synchronize()

    def _load_blend(
        self, folder: Folder, fit: Fit, tensors: names.Tensors, givers: dict[str, str]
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
        self._load(folder, fit, {givers[name]: [each] for name, each in staged.items()})
        for name, each in staged.items():
            flat[indices[name]] = each
        for tensor, new in zip(tensors.values(), flat.split_with_sizes(sizes)[1:], strict=True):
            write_afresh([*stretch(tensor, 0, len(new))], new, self._touch)

    def _touch(self) -> None:
        self.is_touched = True

    def _synchronize(self) -> None:
        """Wait for each GPU, since the writes run on other threads' streams."""
        for device in {tensor.device for tensor in self._all.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)


def _batches(segments: Iterable[Segment], targets: Targets) -> list[_Batch]:
    """Segments in batches of one dtype and device, so that small tensors share each wait."""
    batches: list[_Batch] = []
    filling: dict[Hashable, tuple[_Batch, int]] = {}
    for segment in segments:
        for target in targets.get(segment.tensor.name, ()) if segment.tensor else ():
            kind = segment.dtype, target.dtype, target.device
            batch, room = filling.get(kind) or ([], 0)
            if segment.size > room:
                batch, room = [], limits.SEGMENT_BYTES
                batches.append(batch)
            batch.append((segment, target))
            filling[kind] = batch, room - segment.size
    return batches
