"""A PEFT model as the plain model that merging would give.

The trainer's own layers are never merged: unmerging does not bring their bits back.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper, TrainableTokensWrapper

from pulsenet._errors import UsageError
from pulsenet._torch.names import Tensors, bare_names, named_tensors
from pulsenet._torch.shards import whole


class Merge(NamedTuple):
    """A tensor of an adapted layer, made when called. Two that are equal give the same values."""

    merge: Callable[[Any], Tensors]
    layer: Any
    name: str

    def __call__(self) -> torch.Tensor:
        return self.merge(self.layer)[self.name]


Merges = dict[str, Merge]


def merged(model: Any) -> tuple[Any, Tensors, Merges]:
    """The base model, its tensors by their plain names, and how to merge those that are adapted."""
    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise _unmergeable("A learned prompt")
    base = model.get_base_model() if isinstance(model, PeftModel) else model
    tensors, merges = named_tensors(base), Merges()
    merge = lru_cache(maxsize=1)(_merge)  # A layer's weight and bias come in turn.
    for path, wrapper in _adapted(base, ""):
        (prefix,) = bare_names([path])
        for name in named_tensors(wrapper):
            del tensors[prefix + name]
        layer = _active(wrapper, path)
        plain = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer
        for name, tensor in named_tensors(plain).items():
            tensors[prefix + name] = tensor
            if _is_pending(layer):
                if tensor.dtype.itemsize == 1 or not tensor.is_floating_point():
                    raise _unmergeable(f"The quantized {prefix + name!r}")
                # The trainable tokens of a tied head are those of its embedding.
                tied = getattr(layer, "tied_adapter", None) if name == "weight" else None
                merges[prefix + name] = Merge(merge, tied or layer, name)
    return base, tensors, merges


def _adapted(module: torch.nn.Module, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _adapted(child, f"{path}{name}.")


def _active(layer: Any, path: str) -> Any:
    """The layer that a wrapper runs."""
    if isinstance(layer, BaseTunerLayer):
        return layer
    if isinstance(layer, TrainableTokensWrapper):
        return layer.token_adapter
    if not isinstance(layer, ModulesToSaveWrapper):
        raise _unmergeable(f"The {type(layer).__name__} at {path[:-1]!r}")
    active = [name for name in layer.active_adapters if name in layer.modules_to_save]
    return layer.modules_to_save[active[0]] if active else layer.original_module


def _is_pending(layer: Any) -> bool:
    return isinstance(layer, BaseTunerLayer) and not layer.merged


def _merge(layer: Any) -> Tensors:
    """The layer's merged tensors. PEFT's own code makes them, as in `merge_and_unload`."""
    inner = _stand_in(layer)
    while isinstance(inner, BaseTunerLayer):  # Each adapted parameter of a module wraps it again.
        try:
            inner.merge()
        except (RuntimeError, ValueError) as error:  # PEFT refuses some options, such as aLoRA.
            raise _unmergeable(f"This adapter ({error})") from error
        inner = inner.base_layer
    return dict(inner.named_parameters()) | dict(inner.named_buffers())


def _stand_in(module: Any) -> Any:
    """A copy with whole tensors of its own. FSDP2's modules refuse `deepcopy`."""
    copy = object.__new__(type(module))
    vars(copy).update(
        {
            key: each.copy() if type(each) in (list, dict) else each
            for key, each in vars(module).items()
        }
    )
    vars(copy)["_parameters"] = {
        name: None if each is None else torch.nn.Parameter(whole(each).clone(), False)
        for name, each in module._parameters.items()
    }
    vars(copy)["_modules"] = {
        name: None if child is None else _stand_in(child) for name, child in module._modules.items()
    }
    return copy


def _unmergeable(what: str) -> UsageError:
    return UsageError(f"{what} cannot be merged into plain weights. Publish with lora='adapter'.")
