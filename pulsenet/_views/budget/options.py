"""The Python API's options for budget mode, and their checks."""

import math
import operator
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from typing import SupportsIndex, TypedDict

from pulsenet._errors import UsageError
from pulsenet._format.budget import Budget

_MOST_PATTERNS = 100
_PATTERN_LENGTH = 1000


class BudgetOptions(TypedDict, total=False):
    """The Python API's keywords."""

    max_patch_bytes: int | None
    top_k: float | None
    threshold: float | None
    keep_exact: str | Iterable[str] | None
    warm_up: int | None
    exact: bool


def check_budget(
    max_patch_bytes: SupportsIndex | None = None,
    top_k: float | None = None,
    threshold: float | None = None,
    keep_exact: str | Iterable[str] | None = None,
    warm_up: SupportsIndex | None = None,
    exact: bool = False,
    **unknown: object,
) -> Budget:
    for name in unknown:
        known = ", ".join(Budget.__struct_fields__)
        raise UsageError(f"There is no argument `{name}`. Those of a budget are {known}.")
    if top_k is not None and not (_is_number(top_k) and 0 < top_k <= 1):
        raise UsageError(f"The top-k share is over 0 and at most 1, such as 0.01, not {top_k!r}.")
    if threshold is not None and not (_is_number(threshold) and 0 <= threshold < math.inf):
        raise UsageError(f"The threshold is a number from 0, such as 1e-4, not {threshold!r}.")
    if not isinstance(exact, bool):
        raise UsageError(f"`exact` is True or False, not {exact!r}.")
    if exact and (max_patch_bytes, top_k, threshold) != (None, None, None):
        raise UsageError("An exact version takes no budget. Ask for one or the other.")
    return Budget(
        max_patch_bytes=_whole_number(max_patch_bytes, "`max_patch_bytes`", lowest=1),
        top_k=None if top_k is None else float(top_k),
        threshold=None if threshold is None else float(threshold),
        keep_exact=None if keep_exact is None else _patterns(keep_exact),
        warm_up=_whole_number(warm_up, "The warm-up", lowest=0),
        exact=exact,
    )


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _whole_number(value: SupportsIndex | None, what: str, lowest: int) -> int | None:
    if value is None:
        return None
    with suppress(TypeError):
        number = int(value) if isinstance(value, float) and value.is_integer() else value  # 5e6
        if lowest <= (whole := operator.index(number)) < 2**62 and not isinstance(value, bool):
            return whole
    raise UsageError(f"{what} must be a whole number from {lowest}, not {value!r}.")


def _patterns(given: object) -> tuple[str, ...]:
    patterns = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if len(patterns) > _MOST_PATTERNS:
        raise UsageError(f"At most {_MOST_PATTERNS} globs name the exact tensors. Use wider ones.")
    for each in patterns:
        if not (isinstance(each, str) and 0 < len(each) <= _PATTERN_LENGTH and each.isprintable()):
            raise UsageError(
                f"Exact tensors are named by a glob of up to {_PATTERN_LENGTH:,} characters, "
                f"such as '*norm*', not {each!r:.80}."
            )
    return tuple(map(str, patterns))
