import random

import pytest

from library.format.samples import hash_of
from pulsenet._checkpoint.draft import Draft, Made
from pulsenet._errors import BadDataError
from pulsenet._format import safetensors
from pulsenet._format.layout import File, aligned, layout_of
from pulsenet._format.limits import SEGMENT_BYTES
from pulsenet._os.mapping import Mapping
from pulsenet._os.pool import unwatched


@pytest.mark.parametrize("seed", range(3))
def test_segments_of_any_size_and_selection_are_made_in_small_windows(tmp_path, monkeypatch, seed):
    def make(segment, buffer):
        if is_first_try and segment.number % 3:
            raise BadDataError
        buffer[:] = contents[segment.number]
        return Made(hash_of(buffer), segment.number in patched)

    def window(mapping, offset, size):
        windows.append(size)
        return real(mapping, offset, size)

    chance, windows, real = random.Random(seed), [], Mapping.window
    sizes = chance.choices([1, 777, 70_001, 1_500_001, 5_000_001], [9, 9, 9, 2, 1], k=60)
    tensors = aligned((f"t{n:02}", "U8", (size,)) for n, size in enumerate(sizes))
    header = safetensors.build_header(tensors, {})
    file = File("model.safetensors", 8 + len(header) + sum(sizes), header)
    layout = layout_of([file])
    contents = [chance.randbytes(segment.size) for segment in layout.segments]
    patched = {segment.number for segment in layout.segments if chance.random() < 0.8}
    (tmp_path / file.name).write_bytes(b"?" * file.size)
    monkeypatch.setattr(Mapping, "window", window)

    draft = Draft(tmp_path, layout)
    for is_first_try in True, False:
        draft.fill(make, unwatched, is_patched=lambda segment: segment.number in patched)
        assert bool(draft.missing) == is_first_try
    assert (tmp_path / file.name).read_bytes() == file.prefix + b"".join(contents)
    assert 0 < max(windows) <= SEGMENT_BYTES
