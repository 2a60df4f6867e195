"""Pair a version's tensors with a model's, or say why they do not fit."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import torch

from pulsenet._errors import UsageError
from pulsenet._format import safetensors
from pulsenet._format.manifest import Manifest
from pulsenet._torch.conversions import Cut, Saved
from pulsenet._torch.names import DTYPES, bare_names
from pulsenet._wording import listed

_WIDENINGS = {
    (narrow, wide)
    for narrow in (torch.bfloat16, torch.float16, torch.float32)
    for wide in (torch.float32, torch.float64)
}
_LORA_ADVICE = (
    "A PEFT model takes a version published with lora='adapter', and the same LoraConfig. "
    "A plain model takes a merged one."
)


class Offered(NamedTuple):
    """A version's tensors under their bare names, and under those of their ties."""

    manifest: Manifest
    tensors: dict[str, safetensors.Tensor]

    @classmethod
    def by(cls, manifest: Manifest) -> "Offered":
        layout = manifest.layout
        saved = {tensor.name: tensor for tensor in layout.tensors}
        for file in layout.files:
            ties = safetensors.metadata(file.header).items()
            saved |= {
                tied: saved[name] for tied, name in ties if name in saved and tied not in saved
            }
        tensors = dict(zip(bare_names([*saved]), saved.values(), strict=True))
        if len({tensor.name for tensor in tensors.values()}) < len(layout.tensors):
            raise UsageError(
                "The version has two tensors of one name, in different files. "
                "Load the one you want from the folder that `pulsenet hold` gives."
            )
        return cls(manifest, tensors)


def match(offered: Offered, wanted: dict[str, Saved], ties: dict[str, str]) -> dict[str, list[str]]:
    """For each tensor of the version, the names in `wanted` that take its values."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, (_, _, origin) in wanted.items():
        if isinstance(origin, Cut):
            groups[ties.get(origin.source, origin.source), origin.box].append(name)
        else:
            groups[name].append(name)
    takers: dict[str, list[str]] = defaultdict(list)
    unfilled, unused = [], {tensor.name for tensor in offered.tensors.values()}
    for names in groups.values():
        if found := [name for name in names if name in offered.tensors]:
            givers = {offered.tensors[name].name for name in found}
            _check_fits(offered.tensors[found[0]], wanted[found[0]])
            _check_alike(offered.manifest, givers)
            takers[offered.tensors[found[0]].name].append(found[0])
            unused -= givers
        else:
            unfilled.append(names[0])
    if unfilled or unused:
        is_lora = any(".lora_" in name for name in (*unfilled, *unused))
        raise UsageError(
            f"The tensors are not those of the version, so none was changed. Only here: "
            f"{_some(unfilled)}. Only in the version: {_some(unused)}. "
            + (_LORA_ADVICE if is_lora else "Give the same model.")
        )
    return takers


def _check_fits(saved: safetensors.Tensor, wanted: Saved) -> None:
    dtype = DTYPES.get(saved.dtype)
    is_exact = dtype == wanted.dtype or (dtype, wanted.dtype) in _WIDENINGS
    if saved.shape != wanted.shape or not is_exact:
        advice = "the same model"
        if saved.shape == wanted.shape:
            advice = "a model in the published dtype or a wider one, or publish with `dtype`"
        raise UsageError(
            f"{saved.name!r} is {dtype or saved.dtype} {list(saved.shape)} in the version and "
            f"{wanted.dtype} {list(wanted.shape)} here, so no tensor was changed. "
            f"Give {advice}."
        )


def _check_alike(manifest: Manifest, names: set[str]) -> None:
    if len(names) == 1:
        return
    hashes: dict[str, bytes] = defaultdict(bytes)
    for segment in manifest.layout.segments:
        if segment.tensor and segment.tensor.name in names:
            hashes[segment.tensor.name] += manifest.hash_of(segment)
    if len(set(hashes.values())) > 1:
        raise UsageError(
            f"{_some(names)} differ in the version and are tied here, so no tensor was changed. "
            "Give a model in which they are not tied."
        )


def _some(names: Collection[str]) -> str:
    return listed([*map(repr, names)], most=3) or "none"
