"""The tensors that a model has on disk, in terms of those that it has in memory.

transformers renames some, and fuses others as it loads. Its own way back is traced once, on tensors
without data. Nearly every result is then a plain cut of one tensor, which can be read or written
with no copy between, and by the rank that has it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pulsenet._errors import UsageError
from pulsenet._torch.boxes import Box, Shape
from pulsenet._torch.names import Tensors


class Cut(NamedTuple):
    """A block of one tensor, with its axes in this order."""

    source: str
    box: Box
    order: Shape

    @classmethod
    def all_of(cls, source: str, shape: Shape) -> "Cut":
        return cls(source, Box.around(shape), tuple(range(len(shape))))

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        block = tensor[at] if (at := self.box.slices()) else tensor
        return block.permute(self.order) if self.is_turned else block

    @property
    def is_turned(self) -> bool:
        return self.order != tuple(range(len(self.order)))


class Blend(NamedTuple):
    """A saved tensor that is no plain cut, so `convert` must make it from these tensors."""

    sources: tuple[str, ...]


class Saved(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    origin: Cut | Blend


_traced: WeakKeyDictionary[Any, tuple[object, dict[str, Saved]]] = WeakKeyDictionary()


def saved_form(model: Any, tensors: Tensors) -> dict[str, Saved]:
    """Each tensor that is saved, by its name on disk. `model` is a transformers model or None."""
    kinds = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    if model is None:
        return {name: Saved(*kind, Cut.all_of(name, kind[0])) for name, kind in kinds.items()}
    if model not in _traced or _traced[model][0] != kinds:
        _traced[model] = kinds, dict(_trace(model, tensors))
    return _traced[model][1]


def convert(model: Any, tensors: Tensors) -> Tensors:
    from transformers.core_model_loading import revert_weight_conversion

    try:
        converted: Tensors = revert_weight_conversion(model, dict(tensors))
    except Exception as error:
        raise UsageError(
            f"transformers cannot give this model's tensors their form on disk: {error!r}. "
            "Use its state dict, or a folder from `save_pretrained`."
        ) from error
    return converted


class _Tracing(TorchFunctionMode):
    """A torch mode that marks each tensor with its sources, and keeps views from being copied."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.contiguous:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if made := _tensors_in(result):
            given = (getattr(each, "sources", ()) for each in _tensors_in((args, kwargs)))
            sources = frozenset().union(*given)
            for tensor in made:
                tensor.sources = sources
        return result


def _tensors_in(value: object) -> list[Any]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _trace(model: Any, tensors: Tensors) -> Iterator[tuple[str, Saved]]:
    with torch.inference_mode(False):  # Or a view would not know its base.
        blanks: dict[str, Any] = {}
        for name, tensor in tensors.items():
            blanks[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            blanks[name].sources = frozenset([name])
        with _Tracing():
            results: dict[str, Any] = convert(model, blanks)
    for name, result in results.items():
        sources = sorted(result.sources)
        cut = _as_cut(sources[0], blanks[sources[0]], result)
        yield name, Saved(tuple(result.shape), result.dtype, cut or Blend(tuple(sources)))


def _as_cut(source: str, base: torch.Tensor, view: torch.Tensor) -> Cut | None:
    whole = tuple(base.shape)
    if view is not base and view._base is not base:
        return None
    if view.is_contiguous() and view.numel() == base.numel():
        return Cut.all_of(source, whole)
    axes = {stride: axis for axis, stride in enumerate(base.stride()) if whole[axis] > 1}
    shape, order = [1] * len(whole), []
    for length, stride in zip(view.shape, view.stride(), strict=True):
        if length != 1:
            if stride not in axes:
                return None
            order.append(axes.pop(stride))
            shape[order[-1]] = length
    corner = tuple(map(int, np.unravel_index(int(view.storage_offset()), whole)))
    box = Box(whole, corner, tuple(shape))
    dropped = [axis for axis in range(len(whole)) if axis not in order]
    return Cut(source, box, (*dropped, *order)) if box.overlap(Box.around(whole)) == box else None
