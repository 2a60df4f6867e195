import pytest

from pulsenet._format.safetensors import Tensor
from pulsenet_daemon.engines.compatibility import build_of, misfit, structure_of

HUB = {
    "_name_or_path": "Acme/base",
    "hidden_size": 8,
    "rope_scaling": None,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.42.3",
    "eos_token_id": 0,
    "use_cache": True,
    "text_config": {"sliding_window": 4096},
}
SAVED_AGAIN = {
    "hidden_size": 8,
    "head_dim": 4,
    "rope_parameters": {"rope_theta": 100000.0, "rope_type": "default"},
    "tie_word_embeddings": True,
    "dtype": "float32",
    "transformers_version": "5.25.1",
    "eos_token_id": [0, 2],
    "use_cache": False,
    "text_config": {"sliding_window": 4096},
}


def tensors(*names, dtype="BF16", shape=(8, 8)):
    return [Tensor(name, dtype, shape, 0, 0) for name in names]


RUNNING = build_of(HUB, tensors("embed", "lm_head.weight", "rotary.inv_freq", "norm"))


def test_the_same_model_as_another_library_saves_it_needs_no_restart():
    assert misfit(RUNNING, build_of(SAVED_AGAIN, tensors("norm", "embed", dtype="F32"))) is None


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_theta": 1e6}}, "rope.theta 1000000 in place of 100000"),
        ({"rope_scaling": {"type": "yarn"}, "rope_parameters": None}, 'rope.type "yarn"'),
        ({"text_config": {"sliding_window": 128}}, "text_config.sliding_window 128"),
    ],
)
def test_a_setting_that_shapes_the_model_is_named(change, named):
    assert named in misfit(RUNNING, build_of(SAVED_AGAIN | change, tensors("embed", "norm")))


@pytest.mark.parametrize("other", [tensors("embed"), tensors("embed", "norm", shape=(8, 9))])
def test_a_missing_or_wider_tensor_needs_a_restart(other):
    assert "other tensors" in misfit(RUNNING, build_of(HUB, other))


def test_an_engines_overrides_do_not_count_against_it():
    wanted = build_of(HUB, tensors("embed"))
    assert misfit(structure_of(HUB | {"rope_theta": 5}), wanted) is None
    assert "hidden_size" in misfit(structure_of(HUB | {"hidden_size": 4}), wanted)
