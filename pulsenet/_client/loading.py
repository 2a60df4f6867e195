"""Write a version into torch tensors, in place. Nothing is written unless all of them fit."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

import torch

from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.parallel import for_each, scratch, unwatched
from pulsenet._client.torch_names import DTYPES, identity, named_tensors
from pulsenet._errors import UsageError
from pulsenet._format import limits, safetensors
from pulsenet._format.layout import Layout, Segment
from pulsenet._wording import listed

_WIDENINGS = {
    (narrow, wide)
    for narrow in (torch.bfloat16, torch.float16, torch.float32)
    for wide in (torch.float32, torch.float64)
}


class Destination:
    def __init__(self, weights: Any) -> None:
        self._tensors = dict(named_tensors(weights))
        self.is_touched = False

    def load(self, folder: Folder) -> None:
        layout = folder.manifest.layout
        targets = self._match(layout)
        # A tensor with gaps, or in another order, is filled through a plain copy of it.
        plain = {name: [each.contiguous() for each in group] for name, group in targets.items()}

        def load_one(segment: Segment) -> None:
            if segment.tensor and segment.tensor.name in plain:
                dtype, buffer = DTYPES[segment.tensor.dtype], scratch(segment.size)
                folder.read_checked(segment, buffer)
                values = torch.frombuffer(buffer, dtype=torch.uint8).view(dtype)
                start = segment.part * limits.SEGMENT_BYTES // dtype.itemsize
                with torch.inference_mode():  # It may write to tensors made in any mode.
                    for target in plain[segment.tensor.name]:
                        target.view(-1)[start : start + len(values)].copy_(values)

        self._synchronize()
        self.is_touched = True
        for_each(layout.segments, load_one, unwatched)
        with torch.inference_mode():
            for name, group in targets.items():
                for target, filled in zip(group, plain[name], strict=True):
                    if filled is not target:
                        target.copy_(filled)
        self._synchronize()

    def _match(self, layout: Layout) -> dict[str, list[torch.Tensor]]:
        """For each tensor of the version, those that take its values."""
        saved = {tensor.name: tensor for tensor in layout.tensors}
        if len(saved) < len(layout.tensors):
            raise UsageError(
                "The version has two tensors of one name, in different files. "
                "Load the one you want from the folder that `pulsenet hold` gives."
            )
        sources = {name: name for name in saved}
        for file in layout.files:
            ties = safetensors.metadata(file.header).items()
            sources |= {tied: name for tied, name in ties if name in saved and tied not in saved}

        groups: dict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            groups[identity(name, tensor)].append(name)
        targets: dict[str, list[torch.Tensor]] = defaultdict(list)
        unfilled, unused = [], set(saved)
        for names in groups.values():
            if found := [sources[name] for name in names if name in sources]:
                _check_fits(saved[found[0]], self._tensors[names[0]])
                targets[found[0]].append(self._tensors[names[0]])
                unused -= set(found)
            else:
                unfilled.append(names[0])
        if unfilled or unused:
            raise UsageError(
                f"The tensors are not those of the version, so none was changed. Only here: "
                f"{_some(unfilled)}. Only in the version: {_some(unused)}. Give the same model."
            )
        return targets

    def _synchronize(self) -> None:
        """The copies run on other threads' streams."""
        for device in {tensor.device for tensor in self._tensors.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)


def _check_fits(saved: safetensors.Tensor, tensor: torch.Tensor) -> None:
    dtype = DTYPES.get(saved.dtype)
    is_exact = dtype == tensor.dtype or (dtype, tensor.dtype) in _WIDENINGS
    if saved.shape != tuple(tensor.shape) or not is_exact:
        raise UsageError(
            f"{saved.name!r} is {dtype or saved.dtype} {list(saved.shape)} in the version and "
            f"{tensor.dtype} {list(tensor.shape)} here, so no tensor was changed. "
            "Give the same model, in the published dtype or a wider one."
        )


def _some(names: Collection[str]) -> str:
    return listed([*map(repr, names)], most=3) or "none"
