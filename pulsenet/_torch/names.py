"""What saving and loading torch tensors share: their names, their dtypes' names, and their ties."""

import re
import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from pulsenet._errors import UsageError
from pulsenet._format.dtypes import TORCH_NAMES
from pulsenet._format.safetensors import METADATA
from pulsenet._torch.shards import is_sharded, local

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, attribute)
    for name, attribute in TORCH_NAMES.items()
    if hasattr(torch, attribute)
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Tensors = dict[str, torch.Tensor]

_INNER = "_orig_mod", "_checkpoint_wrapped_module"  # Of torch.compile and activation checkpoints.
_WRAPPING = re.compile(rf"(?<![^.])({'|'.join(_INNER)})\.")
_PARALLEL = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel


def unwrapped(weights: Any) -> Any:
    if isinstance(weights, _PARALLEL):
        return unwrapped(weights.module)
    for inner in _INNER:
        if isinstance(weights, torch.nn.Module) and inner in weights._modules:
            return unwrapped(weights._modules[inner])
    return weights


def is_instance(value: object, library: str, name: str) -> bool:
    """Whether `value` is a `library.name`. A library that is not loaded has made no object."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], name))


def named_tensors(weights: Any) -> Tensors:
    return by_bare_name(pairs_of(weights))


def pairs_of(weights: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(weights, torch.nn.Module):
        _check_not_fsdp1(weights)
        state = weights.state_dict(keep_vars=True)
        weights = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if isinstance(pairs, torch.Tensor) or not hasattr(pairs, "__iter__"):
        raise _not_weights(weights)
    for pair in pairs:
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], str)):
            raise _not_weights(pair)
        _check(*pair)
        yield pair  # type: ignore[misc]


def by_bare_name(pairs: Iterable[tuple[str, torch.Tensor]]) -> Tensors:
    """The tensors by their bare names. No pair is kept, to spare the garbage collector."""
    names, values = [], []
    for name, tensor in pairs:
        names.append(name)
        values.append(tensor)
    names = bare_names(names)
    tensors = dict(zip(names, values, strict=True))
    if len(tensors) < len(names) or METADATA in tensors:
        taken = Counter([*names, METADATA]).most_common(1)[0][0]
        raise UsageError(f"The name {taken!r} is taken. Give each tensor its own.")
    return tensors


def bare_names(names: list[str]) -> list[str]:
    """The names without what torch.compile, activation checkpoints and data parallelism add."""
    together = "".join(names)
    if any(inner in together for inner in _INNER):
        names = [_WRAPPING.sub("", name) for name in names]
    while names and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return names


def ties_of(tensors: Tensors, last: Iterable[str] = ()) -> dict[str, str]:
    """The name that each tied tensor is an alias of. Names in `last` are the aliases by choice."""
    addresses = [local(tensor).data_ptr() for tensor in tensors.values()]
    if len(set(addresses)) == len(addresses):
        return {}
    counts, first = Counter(addresses), dict[Hashable, str]()
    suspects = [name for name, at in zip(tensors, addresses, strict=True) if counts[at] > 1]
    return {
        name: kept
        for name in sorted(suspects, key=set(last).__contains__)
        if tensors[name].numel()
        and (kept := first.setdefault(_identity(tensors[name]), name)) != name
    }


def _identity(tensor: torch.Tensor) -> Hashable:
    own = local(tensor)
    # A rank's shard may be empty, and then has no address.
    place = own.data_ptr() or (own.untyped_storage()._cdata, own.storage_offset())
    return own.device, place, tensor.dtype, tensor.shape, own.stride(), is_sharded(tensor)


def _check(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{name!r} is a {type(tensor).__name__}. Give only torch tensors.")
    if tensor.is_meta:
        raise UsageError(
            f"{name!r} is on the meta device, so its values were offloaded or never loaded. Load "
            "the model with a `device_map` that offloads nothing, or use a saved folder."
        )
    if tensor.layout is not torch.strided:
        raise UsageError(f"{name!r} is sparse. Give its dense values.")
    if tensor.dtype not in DTYPE_NAMES:
        raise UsageError(f"{name!r} is {tensor.dtype}, which safetensors cannot hold. Convert it.")
    marks = tensor.__dict__
    if marks and ("ds_id" in marks or "_fsdp_flattened" in marks or "_is_flat_param" in marks):
        raise _flattened(repr(name))


def _check_not_fsdp1(model: torch.nn.Module) -> None:
    """Refuse an FSDP1 model, whose state dict would gather all of it on every rank's device."""
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    if wrapper and any(isinstance(each, wrapper) for each in model.modules()):
        raise _flattened("The model")


def _flattened(what: str) -> UsageError:
    return UsageError(
        f"{what} is flattened by DeepSpeed ZeRO-3 or FSDP1. "
        "Use FSDP2, or publish a gathered state dict or a saved folder."
    )


def _not_weights(value: object) -> UsageError:
    return UsageError(
        f"A {type(value).__name__} has no named tensors. "
        "Give a module, a dict of tensors, or (name, tensor) pairs."
    )
