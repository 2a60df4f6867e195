import json

import pytest

from pulsenet_daemon.engines.tokenization import change, tokenization_of

EOS = {"id": 3, "content": "<eos>"}
CORE = {
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
    "added_tokens": [EOS],
    "pre_tokenizer": {"type": "ByteLevel", "trim_offsets": True},
}
SETTINGS = {"eos_token": "<eos>", "chat_template": "{{ messages }}"}
RUNNING = {
    "tokenizer.json": CORE,
    "tokenizer_config.json": SETTINGS,
    "config.json": {"eos_token_id": 3},
    "generation_config.json": {"eos_token_id": 3},
}


def changed_by(files, running=RUNNING):
    def read(files):
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in files.items() if v}
        return tokenization_of({name: text.encode() for name, text in texts.items()})

    return change(read(running), read(running | files))


@pytest.mark.parametrize(
    "files",
    [
        dict.fromkeys(RUNNING),
        {"tokenizer.json": None, "tokenizer_config.json": None},
        {"generation_config.json": {"eos_token_id": [3], "pad_token_id": 0}},
        {"tokenizer_config.json": SETTINGS | {"pad_token": "<eos>", "padding_side": "left"}},
        {
            "tokenizer_config.json": SETTINGS | {"pad_token": {"content": "<pad>"}},
            "tokenizer.json": CORE | {"added_tokens": [EOS, {"id": 4, "content": "<pad>"}]},
        },
        {
            "tokenizer_config.json": {"eos_token": "<eos>", "backend": "tokenizers"},
            "chat_template.jinja": "{{ messages }}\n",
            "tokenizer.json": CORE
            | {"model": CORE["model"] | {"merges": [["a", "b"]]}, "pre_tokenizer": None},
        },
    ],
)
def test_a_pad_token_or_another_way_to_save_changes_nothing(files):
    assert changed_by(files) is None


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"chat_template.jinja": "{{ tools }}"}, "chat template"),
        ({"tokenizer_config.json": {"eos_token": "<eos>"}}, "chat template"),
        ({"tokenizer_config.json": SETTINGS | {"eos_token": "b"}}, "EOS"),
        ({"special_tokens_map.json": {"eos_token": "b"}}, "EOS"),
        ({"generation_config.json": {"eos_token_id": [3, 1]}}, "EOS"),
        ({"config.json": {"eos_token_id": 1}}, "EOS"),
        (dict.fromkeys(RUNNING) | {"config.json": {"eos_token_id": 1}}, "EOS"),
        ({"tokenizer.json": CORE | {"added_tokens": [EOS, {"id": 4, "content": "x"}]}}, "'x'"),
        ({"tokenizer.json": CORE | {"model": CORE["model"] | {"merges": []}}}, "vocabulary"),
        ({"tokenizer.json": CORE | {"normalizer": {"type": "Lowercase"}}}, "split text"),
    ],
)
def test_what_changes_an_answer_is_named(files, named):
    assert named in changed_by(files)


def test_a_default_that_is_spelled_out_changes_nothing_but_another_eos_does():
    bare = RUNNING | {"tokenizer_config.json": {"chat_template": "{{ messages }}"}}
    bare["generation_config.json"] = None
    assert changed_by(RUNNING, bare) is None
    assert "EOS" in changed_by({"tokenizer_config.json": SETTINGS | {"eos_token": "b"}}, bare)
    assert "EOS" in changed_by({"generation_config.json": {"eos_token_id": [3, 1]}}, bare)


def test_a_vocabulary_in_another_format_is_compared_as_it_is():
    assert "vocabulary" in changed_by({"tokenizer.model": "b"}, {"tokenizer.model": "a"})


@pytest.mark.parametrize("core", ["[", {"model": 1}, {"added_tokens": [{}]}])
def test_a_file_that_no_engine_could_read_says_nothing(core):
    assert changed_by({"tokenizer.json": core}) is None
