"""Read names: a tensor's layer and kind, the order of checkpoints, and whether models match."""

import re
from collections.abc import Iterable

from pulsenet._format.layout import Layout

OUTSIDE_LAYERS = "(outside the layers)"

_NUMBER = re.compile(r"([0-9]{1,30})")
_POSITION = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_MOST_MISMATCHED = 0.25  # Of the tensors. A head may be added, or an embedding resized.


def layer_of(tensor: str) -> str:
    position = _POSITION.search(tensor)
    return tensor[: position.end()] if position else OUTSIDE_LAYERS


def kind_of(tensor: str) -> str:
    return _POSITION.sub("*", tensor)


def numeric_order(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name))]


def longest_series(names: Iterable[str]) -> list[str]:
    """The largest group of names that differ only in their numbers, in numeric order."""
    series: dict[str, list[str]] = {}
    for name in sorted(filter(_NUMBER.search, names), key=numeric_order):
        series.setdefault(_NUMBER.sub("0", name), []).append(name)
    return max(series.values(), key=len, default=[])


def mismatch(old: Layout, new: Layout) -> str | None:
    """Why two checkpoints cannot be of one model, if they cannot."""
    before, after = ({each.name: each.shape for each in one.tensors} for one in (old, new))
    every = before.keys() | after.keys()
    mismatched = [name for name in every if before.get(name) != after.get(name)]
    if len(mismatched) <= _MOST_MISMATCHED * len(every):
        return None
    # A shape says more than a name that one of them lacks.
    name = min(mismatched, key=lambda each: (each not in after, each not in before, each))
    was, now = (str(list(one[name]))[:80] if name in one else "absent" for one in (before, after))
    return (
        f"{len(mismatched):,} of {len(every):,} tensors differ in name or shape. "
        f"{name[:200]} is {was} in the first and {now} in the second"
    )
