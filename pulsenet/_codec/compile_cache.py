"""Keep compiled kernels on disk, and never fail for the lack of a place to keep them.

numba's own cache refuses to read a folder that it cannot write, raises if it can write none, and
misses edits to the other modules that a kernel inlines. This one stands in for it.
"""

import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, compiler, serialize

_PACKAGE = Path(__file__).parent


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """A cache with one checksummed file for each signature, CPU and toolchain."""

    def __init__(self, kernel_name: str) -> None:
        self._kernel_name = kernel_name

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._file_name(signature, context.codegen())
        for folder in _folders():
            with suppress(OSError):
                stored = (folder / name).read_bytes()
                if stored[:32] == _checksum(stored[32:]):
                    return compiler.CompileResult._rebuild(context, *pickle.loads(stored[32:]))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        name = self._file_name(signature, result.codegen)
        code = serialize.dumps(result._reduce())
        for folder in _folders():
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                # A reader that meets a half-written file finds the checksum wrong, and compiles.
                (folder / name).write_bytes(_checksum(code) + code)
                return

    def _file_name(self, signature: Any, codegen: Any) -> str:
        toolchain = sys.implementation.cache_tag, numba.__version__, numba.config.BOUNDSCHECK
        key = repr((str(signature), codegen.magic_tuple(), toolchain))
        return f"{self._kernel_name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.kernel"


def _checksum(code: bytes) -> bytes:
    return hashlib.sha256(_sources() + code).digest()


@cache
def _sources() -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_PACKAGE.glob("*.py"))))).digest()


def _folders() -> Iterator[Path]:
    if numba.config.CACHE_DIR:
        yield Path(numba.config.CACHE_DIR, "pulsenet")
        return
    yield _PACKAGE / "__pycache__"
    with suppress(RuntimeError):  # The user has no home.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pulsenet")
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"pulsenet-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        # Loading a kernel runs it, so nobody else may be able to write to this folder.
        status = folder.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            yield folder
