import json

import numpy as np
import pytest

from library.codec.samples import noise, training_step, view
from pulsenet._codec import encode, pack, planes


def patch_bytes(old, new, dtype):
    return len(encode(view(old), view(new), dtype)[0])


def entropy_bytes(old, new):
    """Of each BF16 weight's step, given its old exponent."""

    def bits(symbols):
        counts = np.unique(symbols, return_counts=True)[1]
        return -(counts * np.log2(counts / symbols.size)).sum()

    exponents = (old >> 7 & 0xFF).astype(np.int32)
    return (bits(exponents << 16 | new - old) - bits(exponents)) / 8


@pytest.mark.parametrize("rate", [1e-7, 1e-6, 1e-5, 5e-5])
def test_a_training_step_costs_little_more_than_its_entropy(rate):
    old, new = training_step(1 << 20, rate)
    assert patch_bytes(old, new, "BF16") < 1.08 * entropy_bytes(old, new)


def test_bf16_values_cost_about_the_same_in_f32():
    old, new = training_step(1 << 18, 1e-6)
    wide = [words.astype(np.uint32) << 16 for words in (old, new)]
    assert patch_bytes(*wide, "F32") < 1.01 * patch_bytes(old, new, "BF16")


def test_a_dense_step_still_gains_from_the_old_weights():
    old, new = training_step(1 << 18, 1e-3)
    assert patch_bytes(old, new, "BF16") < 0.7 * len(pack(view(new), "BF16"))


def test_the_rare_high_bytes_of_a_dense_step_cost_little():
    old, new = training_step(1 << 18, 1e-3)
    assert patch_bytes(old, new, "BF16") < 1.15 * entropy_bytes(old, new)


@pytest.mark.parametrize("rate", [1e-3, 5e-3, 1e-2, 2e-2, 1])
def test_a_dense_step_takes_about_the_smaller_of_differences_and_an_anchor(rate):
    old, new = training_step(1 << 18, rate)
    differences = 1 + len(planes.encode(old, new, is_file=False))
    assert patch_bytes(old, new, "BF16") <= min(1.04 * differences, len(pack(view(new), "BF16")))


def test_a_few_changed_integers_cost_a_few_bytes_each():
    old = noise(np.random.default_rng(0), "I8", 1 << 18)
    new = old.copy()
    new[np.random.default_rng(1).integers(0, old.size, 200)] += 1
    assert patch_bytes(old, new, "I8") < 200 * 8


def test_a_small_tensor_pays_little_overhead():
    old, _ = training_step(576, 0)
    new = old.copy()
    assert patch_bytes(old, new, "BF16") == 1
    new[300] += 1
    assert patch_bytes(old, new, "BF16") <= 8


def test_a_bf16_anchor_is_two_thirds_of_the_dense_size():
    weights, _ = training_step(1 << 20, 0)
    assert len(pack(view(weights), "BF16")) < 0.67 * weights.nbytes


def test_a_zeroed_tensor_packs_to_almost_nothing():
    assert len(pack(memoryview(bytes(1 << 20)), "F32")) < 300


def test_a_file_gets_a_match_search():
    text = json.dumps([{"content": f"<token {n}>", "special": True} for n in range(5000)]).encode()
    assert len(pack(memoryview(text), None)) < len(text) / 10
