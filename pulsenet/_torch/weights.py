"""Whatever `publish` is given, as named tensors and what goes with them."""

import mmap
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from pulsenet._errors import UsageError
from pulsenet._torch import names, shards
from pulsenet._torch.names import DTYPE_NAMES, DTYPES, Tensors
from pulsenet._views.cast.rules import saved_dtype

if TYPE_CHECKING:
    from pulsenet._torch.lora import Merges

MODEL_FILE, ADAPTER_FILE = "model.safetensors", "adapter_model.safetensors"

# Copies a stream's nth tensor, in that dtype, and returns the copy. None if it has no room for it.
Keep = Callable[[int, torch.Tensor, torch.dtype], torch.Tensor | None]


@dataclass
class Weights:
    tensors: Tensors
    ties: dict[str, str] = field(default_factory=dict)
    merges: "Merges" = field(default_factory=dict)  # These give a tensor's values in its place.
    model: Any = None  # If they are a transformers model's.
    adapter_config: bytes | None = None
    are_copies: bool = False  # They may be dropped one by one.

    def whole(self, name: str) -> torch.Tensor:
        """The tensor, gathered and merged. Every rank must call this, in the same order."""
        return self.merges[name]() if name in self.merges else shards.whole(self.tensors[name])


def is_stream(given: object) -> bool:
    return not isinstance(given, torch.nn.Module | Collection)


def has_adapter(module: object) -> bool:
    return isinstance(module, torch.nn.Module) and bool(getattr(module, "peft_config", None))


def transformers_model(module: object) -> Any:
    is_one = names.is_instance(module, "transformers.modeling_utils", "PreTrainedModel")
    return module if is_one else None


def collect(
    given: Any, cast: str | None, as_adapter: bool, rank: int, keep: Keep | None
) -> Weights:
    given = names.unwrapped(given)
    if as_adapter:
        weights = _adapter(given)
    elif is_stream(given):
        weights = Weights(names.by_bare_name(_copies(given, cast, rank, keep)), are_copies=True)
    else:
        weights = _in_place(given)
    if not weights.tensors:
        raise UsageError("There are no tensors to publish. A generator can be read only once.")
    return weights


def _adapter(module: Any) -> Weights:
    if not has_adapter(module):
        raise UsageError("lora='adapter' takes a PEFT model. Leave it out for any other.")
    from pulsenet._torch import lora

    tensors, config = lora.adapter(module)
    return Weights(tensors, adapter_config=config)


def _in_place(given: Any) -> Weights:
    if has_adapter(given):
        from pulsenet._torch import lora

        given, tensors, merges = lora.merged(given)
    else:
        tensors, merges = names.named_tensors(given), {}
    model = transformers_model(given)
    for name in getattr(model, "_keys_to_ignore_on_save", None) or ():
        tensors.pop(name, None)
    # Merging parts a tensor from those that it was tied to.
    unmerged = (
        {name: tensors[name] for name in tensors if name not in merges} if merges else tensors
    )
    ties = names.ties_of(unmerged, last=getattr(model, "all_tied_weights_keys", None) or ())
    return Weights(tensors, ties, merges, model)


def _copies(
    given: Any, cast: str | None, rank: int, keep: Keep | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """A copy of each tensor, made as it comes, since a generator may use its buffer again."""
    seen = {}
    for number, (name, tensor) in enumerate(names.pairs_of(given)):
        seen[name] = DTYPE_NAMES[tensor.dtype]
        dtype = DTYPES[saved_dtype(name, seen, cast)]
        if shards.is_sharded(tensor):
            # The device may have no room for them all. Only what must be gathered stays there.
            device = "cpu" if shards.shard_of(tensor) else tensor.device
            yield name, tensor.to(device, dtype, copy=True)
        elif rank:  # The first rank gives those that all have.
            yield name, torch.empty_like(tensor, dtype=dtype, device="meta")
        elif keep and (kept := keep(number, tensor, dtype)) is not None:
            yield name, kept
        else:
            near = tensor if tensor.is_cpu else tensor.to(dtype)  # Half as much then crosses.
            yield name, _empty(tensor.shape, dtype).copy_(near)


def _empty(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor on pages of its own, which go back to the system once it is dropped."""
    if (size := shape.numel() * dtype.itemsize) < 16 * mmap.PAGESIZE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype).view(shape)
