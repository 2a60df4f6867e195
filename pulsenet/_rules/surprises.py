"""What a publisher should be told about a version, because it may be a mistake."""

from pulsenet._format.layout import Layout
from pulsenet._format.safetensors import SUFFIX
from pulsenet._wording import listed


def surprises(before: Layout | None, after: Layout) -> list[str]:
    if before is after:
        return []
    old, new = _other_files(before), _other_files(after)
    notes = []
    if new - old:
        notes.append(f"Peers get these files with the weights: {listed(new - old)}.")
    if old - new:
        notes.append(f"Peers no longer have these files: {listed(old - new)}.")
    if before and {t.name for t in before.tensors}.isdisjoint(t.name for t in after.tensors):
        notes.append(
            "This version has no tensor of the one before. Check that it is the same model."
        )
    return notes


def _other_files(layout: Layout | None) -> set[str]:
    return (
        {file.name for file in layout.files if not file.name.endswith(SUFFIX)} if layout else set()
    )
