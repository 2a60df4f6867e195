"""Phrases that several commands print."""

from collections.abc import Iterator

from pulsenet._client.publication import Published
from pulsenet._wording import held_back, listed, size
from pulsenet_cli.output.terminal import note


def version(number: int, step: int | None, state: str) -> str:
    at = "" if step is None else f"step {step}, "
    return f"version {number} ({at}hash {state[:12]})"


def share(changed: int, total: int) -> str:
    return f"{100 * changed / max(total, 1):.3g}%"


def change(changed: int, total: int, patch_bytes: int, dense_bytes: int) -> str:
    return (
        f"{changed:,} of {total:,} weights changed ({share(changed, total)}). "
        f"The patch is {size(patch_bytes)}, against {size(dense_bytes)} in full."
    )


def outcome(done: Published) -> Iterator[str]:
    yield change(done.changed, done.total, done.patch_bytes, done.dense_bytes)
    if done.residual:
        yield f"It is not exact: {held_back(done.residual, done.residual_max)}."


def note_left_out(names: list[str]) -> None:
    if names:
        note(f"Left out, as not needed for inference: {listed(names)}. --include sends them.")
