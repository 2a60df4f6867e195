"""Learn where an engine keeps each weight of a checkpoint.

An engine fuses tensors and shards them over its ranks, by rules that differ for each model. So its
own loader is run once with every write held back, and each copy that it would make is noted. A
loader that does anything but copy is refused, and so is a model that does not hold those values.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulsenet._errors import PulsenetError
from pulsenet._torch.flat import bits

Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], object]

_aten = torch.ops.aten
_PADDING = _aten.fill_.Scalar, _aten.fill_.Tensor, _aten.zero_.default
_COMPARED_WEIGHTS = 1 << 22  # At a time, since the engine has taken nearly all of the device.


class Placement(NamedTuple):
    """Where a box of a checkpoint's tensor lies in the model."""

    offset: int  # Of the box, in the checkpoint's tensor.
    strides: tuple[int, ...]
    view: torch.Tensor  # Of the model's memory, in the box's shape.

    def locate(
        self, start: int, indices: NDArray[np.uint32], kind: np.dtype[Any]
    ) -> tuple[slice | NDArray[np.bool_], NDArray[Any]]:
        """Return which of a delta's weights are in the box, and their indices in the storage."""
        axes, first, at = self._axes(), self.offset - start, int(self.view.storage_offset())
        if len(axes) == 1 and axes[0][::2] == (1, 1):  # It is one run on both sides, as most are.
            ends = (min(max(end, 0), 2**32 - 1) for end in (first, first + axes[0][1]))
            run = slice(*indices.searchsorted(np.fromiter(ends, np.uint32)))
            own = indices[run].astype(kind)
            return run, np.add(own, at - first, out=own) if len(own) else own
        rest, found = indices.astype(np.int64) - first, np.full(len(indices), at, np.int64)
        inside = rest >= 0
        for stride, size, step in axes:
            index, rest = np.divmod(rest, stride) if stride > 1 else (rest, rest * 0)
            inside &= index < size
            found += index * step
        inside &= rest == 0
        return inside, found[inside].astype(kind)

    def _axes(self) -> list[tuple[int, int, int]]:
        """Return the axes from the outermost, joined where both sides run on without a gap."""
        axes: list[tuple[int, int, int]] = []
        for axis in sorted(
            zip(self.strides, self.view.shape, self.view.stride(), strict=True), reverse=True
        ):
            stride, size, step = axis
            if axes and axes[-1][::2] == (stride * size, step * size):
                axes[-1] = stride, axes[-1][1] * size, step
            elif size > 1:
                axes.append(axis)
        return axes


def place(
    model: torch.nn.Module, load: Loader, checkpoint: Mapping[str, torch.Tensor]
) -> dict[str, list[Placement]]:
    """Return each tensor's placements. Each must be contiguous, with a storage of its own."""
    rehearsal = _Rehearsal(model, checkpoint)
    with torch.no_grad(), rehearsal:
        load(iter(checkpoint.items()))
    written = {address(each.view) for group in rehearsal.found.values() for each in group}
    for name, parameter in model.named_parameters():
        if address(parameter) not in written:
            raise PulsenetError(f"{name} is not loaded by a plain copy.")
    for name, group in rehearsal.found.items():
        for offset, strides, view in group:
            if not _holds(view, checkpoint[name].as_strided(view.shape, strides, offset)):
                raise PulsenetError(f"The engine's {name} is not that of the version before.")
    return dict(rehearsal.found)


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def addresses(model: torch.nn.Module) -> set[int]:
    return {address(each) for each in (*model.parameters(), *model.buffers()) if each.numel()}


def _holds(view: torch.Tensor, values: torch.Tensor) -> bool:
    if view.numel() > _COMPARED_WEIGHTS:
        axis = view.shape.index(max(view.shape)) if view.shape[0] == 1 else 0
        return all(map(_holds, view.chunk(2, axis), values.chunk(2, axis)))
    return torch.equal(bits(view), bits(values.to(view.device, view.dtype)))


class _Rehearsal(TorchDispatchMode):
    """A dry run that notes each copy. It acts on this thread alone, so the engine may serve."""

    def __init__(self, model: torch.nn.Module, checkpoint: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = addresses(model)
        self._sources = {address(t): (name, t.dtype) for name, t in checkpoint.items()}
        self.found: dict[str, list[Placement]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
        # A number that is read from the model, such as an expert's slot, cannot go stale.
        weights = [t for t in tensors if address(t) in self._model and t.is_floating_point()]
        is_write = func._schema.is_mutable and address(tree_leaves(args)[0]) in self._model
        if func.is_view or not (weights or is_write):
            return func(*args, **kwargs or {})
        if func is _aten.copy_.default:
            self._note(*args[:2])
        elif func not in _PADDING:
            raise PulsenetError(f"The model's loader computes with its weights, by {func}.")
        return args[0]

    def _note(self, view: torch.Tensor, source: torch.Tensor) -> None:
        name, dtype = self._sources.get(address(source), (None, None))
        if not view.numel():
            return
        is_box = source.shape == view.shape and 0 not in source.squeeze().stride()
        if name is None or dtype != source.dtype or not is_box:
            raise PulsenetError("The model's loader changes a tensor before it copies it.")
        placement = Placement(int(source.storage_offset()), source.stride(), view.data)
        self.found[name].append(placement)
