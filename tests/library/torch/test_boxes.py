import numpy as np

from pulsenet._torch.boxes import Box


def test_a_boxs_runs_are_its_places_in_any_stretch_of_the_whole():
    random = np.random.default_rng(0)
    for _ in range(500):
        box = Box.around(random.integers(1, 6, random.integers(1, 5)).tolist())
        for axis in random.integers(len(box.whole), size=random.integers(3)):
            box = box.chunk(axis, 2, random.integers(2))
        numbers = np.arange(np.prod(box.whole)).reshape(box.whole)
        start, stop = sorted(random.integers(-3, numbers.size + 4, 2))
        indices = numbers[box.slices()].ravel()
        expected = [(place, n) for n, place in enumerate(indices) if start <= place < stop]
        runs = box.runs(start, stop) if box.volume else ()
        assert [(to + n, at + n) for to, at, size in runs for n in range(size)] == expected
