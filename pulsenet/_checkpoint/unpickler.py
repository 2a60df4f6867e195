"""The program that `pickles` runs. Its arguments are a name and two descriptors for each file.

It fails with one line on stderr.
"""

import pickle
import sys
import tempfile
import zipfile

import torch

from pulsenet._errors import PulsenetError
from pulsenet._format import dtypes, safetensors
from pulsenet._format.layout import File, aligned
from pulsenet._os import files

_SAFE_SINCE = "2.6"  # Before it, a file could run code in spite of `weights_only`.
_DTYPES = {torch_name: name for name, torch_name in dtypes.TORCH_NAMES.items()}
_WAY_IN = "Load it yourself, and give the model to `Publisher.publish` or `save_pretrained`."


def main(arguments: list[str]) -> None:
    if torch.__version__ < _SAFE_SINCE:  # Torch compares it as a version.
        sys.exit(
            f"This torch cannot read {arguments[0]} safely. Upgrade it to {_SAFE_SINCE} or later."
        )
    for at in range(0, len(arguments), 3):
        name, source, result = arguments[at : at + 3]
        try:
            _save(_load(name, f"/proc/self/fd/{source}"), int(result))
        except PulsenetError as error:
            sys.exit(str(error))
        except OSError as error:
            sys.exit(
                f"{name} cannot be converted in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for the model."
            )


def _load(name: str, path: str) -> dict[str, torch.Tensor]:
    try:
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise PulsenetError(
            f"{name} is damaged, or holds objects that could run code. If you trust it: {_WAY_IN}"
        ) from error
    except Exception as error:  # Torch raises nearly any type for a damaged file.
        raise PulsenetError(
            f"{name} is damaged or cut short. Wait until it is written in full, or save it again."
        ) from error
    if not isinstance(loaded, dict):
        raise PulsenetError(f"{name} is not a state dict. {_WAY_IN}")
    for key, value in loaded.items():
        if not (isinstance(key, str) and key != safetensors.METADATA and _is_plain(value)):
            raise PulsenetError(f"In {name}, {str(key)[:200]!r} is no plain tensor. {_WAY_IN}")
    return loaded


def _is_plain(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_meta and bool(_dtype(value))


def _dtype(tensor: torch.Tensor) -> str:
    return _DTYPES.get(str(tensor.dtype).removeprefix("torch."), "")


def _save(tensors: dict[str, torch.Tensor], descriptor: int) -> None:
    entries = aligned((name, _dtype(each), tuple(each.shape)) for name, each in tensors.items())
    prefix = File("", 0, safetensors.build_header(entries, {})).prefix
    files.write_at(descriptor, 0, prefix)
    for entry in entries:
        if entry.size:
            tensor = tensors.pop(entry.name).detach().resolve_conj().resolve_neg().contiguous()
            data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
            files.write_at(descriptor, len(prefix) + entry.offset, data.data)


if __name__ == "__main__":
    main(sys.argv[1:])
