"""Advice for weights in a format that pulsenet does not read."""

import re
from collections.abc import Sequence

_THEN = "and publish what that writes."
# The first that fits any file wins, so the general ones come last.
_FORMATS = (
    (
        r".*_model_states\.pt",
        "is part of a DeepSpeed checkpoint. Run `python zero_to_fp32.py . OUT "
        f"--safe_serialization` in its folder, {_THEN}",
    ),
    (
        r".*\.distcp",
        "is part of a distributed checkpoint (DCP). Call `Publisher.publish(model)` on every rank, "
        "or save with `torch.distributed.checkpoint.HuggingFaceStorageWriter`.",
    ),
    (
        r".*model_world_size_\d+_rank_\d+\.pt",
        "is one rank's part of a verl checkpoint. Add `hf_model` to the checkpoint's "
        f"`save_contents`, or run `python -m verl.model_merger merge`, {_THEN}",
    ),
    (
        r".*\.gguf",
        "is GGUF. Publish the model that it was made from, and convert it on each host with "
        "`join --exec`.",
    ),
    (
        r".*\.(pt|pth|ckpt|bin|pkl)",
        "is in another format. Load it, and give the model or its state dict to "
        "`Publisher.publish`. A state dict that is named pytorch_model.bin is read as it is.",
    ),
    (
        r".*\.(h5|hdf5|keras|msgpack|npz|onnx|pb|nemo)",
        "is in another format. Load it, save its arrays with `safetensors.numpy.save_file`, "
        + _THEN,
    ),
)


def way_in(names: Sequence[str]) -> str | None:
    for pattern, advice in _FORMATS:
        if name := next((name for name in names if re.fullmatch(pattern, name.lower())), None):
            return f"{name} {advice}"
    return None
