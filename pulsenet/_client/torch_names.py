"""What saving and loading torch tensors share: their dtypes' names, and which of them are tied."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from pulsenet._errors import UsageError

_TORCH_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, attribute)
    for name, attribute in _TORCH_NAMES.items()
    if hasattr(torch, attribute)
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_COMPILED = "_orig_mod"
_PARALLEL = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel


def named_tensors(weights: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Names are those of the bare model, whether or not it is compiled or data-parallel."""
    if isinstance(weights, torch.nn.Module):
        weights = getattr(weights, _COMPILED, weights)
        weights = weights.module if isinstance(weights, _PARALLEL) else weights
        weights = {k: v for k, v in weights.state_dict().items() if isinstance(v, torch.Tensor)}
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if isinstance(pairs, torch.Tensor) or not hasattr(pairs, "__iter__"):
        raise _not_weights(weights)
    for pair in pairs:
        match pair:
            case (str(name), torch.Tensor() as tensor):
                yield name.replace(f"{_COMPILED}.", ""), _plain(name, tensor)
            case (str(name), value):
                raise UsageError(f"{name!r} is a {type(value).__name__}. Give only torch tensors.")
            case _:
                raise _not_weights(pair)


def identity(name: str, tensor: torch.Tensor) -> Hashable:
    """The same for tied tensors, for as long as they are alive."""
    if not tensor.numel():
        return name
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    is_sharded = hasattr(tensor, "full_tensor")
    if is_sharded or tensor.is_meta or tensor.layout != torch.strided:
        raise UsageError(f"{name!r} is sharded, sparse or on the meta device. Give it whole.")
    if tensor.dtype not in DTYPE_NAMES:
        raise UsageError(f"{name!r} is {tensor.dtype}, which safetensors cannot hold. Convert it.")
    return tensor.detach()


def _not_weights(value: object) -> UsageError:
    return UsageError(
        f"A {type(value).__name__} has no named tensors. "
        "Give a module, a dict of tensors, or (name, tensor) pairs."
    )
