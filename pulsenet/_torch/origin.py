"""The folder that a transformers model was loaded from, and what is in it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pulsenet._checkpoint.roles import CONFIG, OF_WEIGHTS, supplement
from pulsenet._checkpoint.selection import choose, select
from pulsenet._checkpoint.source import Source, open_all
from pulsenet._errors import PulsenetError
from pulsenet._views.cast import fp32

_last_read: WeakKeyDictionary[Any, dict[str, bytes]] = WeakKeyDictionary()


def folder_of(model: Any) -> Path | None:
    """The folder that the model was loaded from, if it is still on this host."""
    from huggingface_hub import try_to_load_from_cache

    name, revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
    if name and Path(name, CONFIG).is_file():
        return Path(name)
    with suppress(ValueError):  # It is no name on the Hub.
        if isinstance(cached := try_to_load_from_cache(name, CONFIG, revision=revision), str):
            return Path(cached).parent
    return None


def files_of(model: Any, include: Sequence[str]) -> dict[str, bytes]:
    """All that publishing its folder would send, but for the weights and what describes them.

    They are remembered, since a trainer may delete the checkpoint that it resumed from.
    """
    if folder := folder_of(model):
        paths = choose(folder, include, whole=False, pickled=False).files
        names = (name for name in supplement([], paths) if not OF_WEIGHTS.fullmatch(name))
        _last_read[model] = {name: paths[name].read_bytes() for name in names}
    return dict(_last_read.get(model, {}))


def fp32_in(folder: Path) -> frozenset[str]:
    """The tensors that the folder has in FP32 on purpose. Its weights may be gone by now."""
    with suppress(PulsenetError, OSError), open_all(select(folder, whole=False).files) as files:
        return fp32.in_checkpoint(Source(files).layout)
    return frozenset()
