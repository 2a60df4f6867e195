"""The tensors that a checkpoint has in FP32 on purpose, which a cast must not round."""

import re
from collections.abc import Mapping

from pulsenet._format.layout import Layout
from pulsenet._views.cast.rules import is_scale

HALVES = "BF16", "F16"

_ADAPTER = re.compile(r"lora_|trainable_tokens_")


def is_adapter(name: str) -> bool:
    """Whether a tensor is PEFT's own, which it trains in FP32 whatever the model's dtype."""
    return bool(_ADAPTER.search(name))


def among_halves(dtypes: Mapping[str, str], counts: Mapping[str, int]) -> frozenset[str]:
    """The FP32 tensors of a checkpoint that is mostly 16-bit. A master copy has none."""
    singles, lead = set(), 0
    for name, dtype in dtypes.items():
        if dtype in HALVES:
            lead += counts[name]
        elif dtype == "F32" and not is_adapter(name) and not is_scale(name, dtypes):
            lead -= counts[name]
            singles.add(name)
    return frozenset(singles if lead > 0 else ())


def in_checkpoint(layout: Layout) -> frozenset[str]:
    dtypes = {tensor.name: tensor.dtype for tensor in layout.tensors}
    return among_halves(dtypes, {tensor.name: tensor.weights for tensor in layout.tensors})
