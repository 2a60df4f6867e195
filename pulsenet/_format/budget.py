"""What a publisher allows one version to cost."""

from typing import Annotated

import msgspec
from msgspec import Meta

from pulsenet._format.messages import Count, Message


class Budget(Message, frozen=True, kw_only=True):
    """A version's limits. A field that is None is taken from the node's own budget."""

    max_patch_bytes: Count | None = None
    top_k: Annotated[float, Meta(gt=0, le=1)] | None = None  # A share of all the weights.
    threshold: Annotated[float, Meta(ge=0)] | None = None
    keep_exact: tuple[str, ...] | None = None  # Globs of tensors' names.
    warm_up: Count | None = None  # Versions after the first.
    exact: bool = False

    def over(self, defaults: "Budget") -> "Budget":
        given = {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}
        return msgspec.structs.replace(defaults, **given)

    def limits(self, version: int) -> bool:
        is_set = self.max_patch_bytes or self.top_k or self.threshold
        return bool(is_set) and not self.exact and version > 1 + (self.warm_up or 0)


NO_BUDGET = Budget()
