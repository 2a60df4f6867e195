"""What a version's configs mean for a transformers model that is already built.

A setting that the user overrode on loading it is the user's, until a version changes it.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pulsenet._checkpoint.config import changes, settings_of
from pulsenet._checkpoint.folder import Folder
from pulsenet._checkpoint.roles import CONFIG, GENERATION, settings_in
from pulsenet._errors import UsageError
from pulsenet._torch import origin
from pulsenet._wording import listed

_TIE = "tie_word_embeddings"  # The tensors show whether that fits.

_last_stops: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


def check_config(model: Any, folder: Folder) -> None:
    """Raise if the version's config builds a model that computes something else."""
    wanted = _settings(model, folder.path)
    changed = changes(settings_of(model.config.to_dict()), wanted)
    if changed and (start := _start(model)):
        overridden = _settings(model, start).items() & wanted.items()
        changed = {k: each for k, each in changed.items() if (k, wanted[k]) not in overridden}
    if found := [each for key, each in changed.items() if not key.endswith(_TIE)]:
        raise UsageError(
            f"The version's config has {listed(found, most=2)}, so no tensor was changed. Load "
            "the model again from the version, or sync its `state_dict()` to keep your settings."
        )


def follow_stops(model: Any, folder: Folder) -> None:
    """Make the model stop at the version's EOS, if that has changed."""
    generation, new = getattr(model, "generation_config", None), _stops(folder.text)
    if generation is None or new is None:
        return
    if model not in _last_stops and (start := _start(model)):
        with suppress(OSError):
            _last_stops[model] = _stops(lambda name: _bytes(start / name))
    if new != _last_stops.get(model):
        generation.eos_token_id = _last_stops[model] = new


def _start(model: Any) -> Path | None:
    """The folder that the model was loaded from, unless it is a link that may have moved since."""
    folder = origin.folder_of(model)
    return None if not folder or folder.is_symlink() else folder


def _settings(model: Any, folder: Path) -> dict[str, str]:
    """The settings of a folder's config, which says nothing if it is absent or another kind's."""
    if settings_in(_bytes(folder / CONFIG)).get("model_type") == model.config.model_type:
        with suppress(Exception):  # A class of the user's own may read no config.
            config = type(model.config).from_pretrained(folder, local_files_only=True)
            return settings_of(config.to_dict())
    return {}


def _stops(read: Callable[[str], bytes]) -> object:
    return settings_in(read(GENERATION) or read(CONFIG)).get("eos_token_id")


def _bytes(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
