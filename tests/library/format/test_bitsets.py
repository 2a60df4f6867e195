import random
from collections import Counter

import pytest

from pulsenet._format import limits
from pulsenet._format.bitsets import any_of, as_bytes, bits_of, lowest, numbers_in

SETS = [[0], [7], [8], [0, 1, 2, 700], [63, 64, 65], [5, limits.SEGMENTS - 1]]


@pytest.mark.parametrize("numbers", [[], *SETS], ids=str)
def test_a_set_gives_back_its_numbers_in_order(numbers):
    bits = bits_of(iter(numbers[::-1] * 2))
    is_right = bits == sum(1 << number for number in numbers)
    assert is_right and numbers_in(bits) == numbers


@pytest.mark.parametrize("numbers", SETS, ids=str)
def test_the_lowest_is_found(numbers):
    assert lowest(bits_of(numbers)) == numbers[0]


def test_bytes_start_with_the_lowest_bit_and_have_no_padding():
    assert [as_bytes(bits_of(each)) for each in ([], [7], [0, 9])] == [b"", b"\x80", b"\1\2"]


@pytest.mark.parametrize("numbers", SETS[:-1], ids=str)
def test_each_member_is_as_likely_to_be_drawn_however_they_cluster(numbers):
    random.seed(0)
    drawn = Counter(any_of(bits_of(numbers)) for _ in range(2000))
    assert drawn == pytest.approx(dict.fromkeys(numbers, 2000 / len(numbers)), rel=0.15)
