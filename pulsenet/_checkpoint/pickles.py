"""Turn `pytorch_model.bin` and its kin into safetensors.

A child process reads them, so that neither a node nor a command ever imports torch.
"""

import importlib.util
import json
import os
import posixpath
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pulsenet._checkpoint.source import changed, open_all
from pulsenet._errors import PulsenetError
from pulsenet._format import limits
from pulsenet._format.safetensors import SUFFIX
from pulsenet._os import files
from pulsenet._os.pool import OnProgress, unwatched
from pulsenet._os.stamp import is_written_since, stamp_of

INDEX = ".index.json"
_NAME = re.compile(
    r"(?P<stem>(.*/)?(pytorch_model|adapter_model|diffusion_pytorch_model))"
    r"(?P<shard>-\d+-of-\d+)?\.bin(?P<index>\.index\.json)?"
)
_POLL_SECONDS = 0.1


def is_pickled(name: str) -> bool:
    """Whether it is a file of weights that transformers or PEFT has pickled, or their index."""
    return bool(_NAME.fullmatch(name))


def converted_stem(name: str) -> str:
    """The stem that the same weights would have as safetensors."""
    stem = _NAME.sub(r"\g<stem>", name)
    return re.sub(r"(^|/)pytorch_model$", r"\1model", stem)


def check_torch(path: Path) -> None:
    if not importlib.util.find_spec("torch"):
        raise PulsenetError(
            f"{path} is a pickle, which only torch can read. Run `pip install torch` where "
            f"pulsenet is installed, or save the model as {SUFFIX}, as `save_pretrained` does."
        )


@contextmanager
def open_converted(
    paths: Mapping[str, Path], on_progress: OnProgress = unwatched
) -> Iterator[dict[str, int]]:
    with open_all(paths) as descriptors, converted(descriptors, on_progress) as result:
        yield result


@contextmanager
def converted(descriptors: Mapping[str, int], on_progress: OnProgress) -> Iterator[dict[str, int]]:
    """The same files, with a nameless temporary one in place of each that is pickled."""
    pickled = {name: each for name, each in descriptors.items() if is_pickled(name)}
    stamps = {name: stamp_of(os.fstat(each)) for name, each in pickled.items()}
    with ExitStack() as stack:
        made = {name: stack.enter_context(tempfile.TemporaryFile()).fileno() for name in pickled}
        jobs = {name: (pickled[name], made[name]) for name in pickled if not name.endswith(INDEX)}
        if jobs:
            _unpickle(jobs, on_progress)
        for name in pickled.keys() - jobs.keys():
            files.write_at(made[name], 0, _converted_index(name, pickled[name]))
        for name, stamp in stamps.items():
            if is_written_since(stamp, pickled[name]):
                raise changed(name)
        yield {_converted_name(name): each for name, each in {**descriptors, **made}.items()}


def _converted_name(name: str) -> str:
    if not (parts := _NAME.fullmatch(name)):
        return name
    return converted_stem(name) + (parts["shard"] or "") + SUFFIX + (parts["index"] or "")


def _converted_index(name: str, descriptor: int) -> bytes:
    try:
        size = min(os.fstat(descriptor).st_size, limits.HEADER_BYTES)
        index = json.loads(files.read_at(descriptor, 0, size))
        shards = {
            key: _converted_name(posixpath.normpath(shard))
            for key, shard in index["weight_map"].items()
        }
        return (json.dumps({**index, "weight_map": shards}, indent=2) + "\n").encode()
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise PulsenetError(
            f"{name} is not JSON with a weight_map. Save the checkpoint again."
        ) from error


def _unpickle(jobs: Mapping[str, tuple[int, int]], on_progress: OnProgress) -> None:
    """Convert the files in a child. `jobs` has each one's descriptor, and that of its result."""
    arguments = [str(part) for name, pair in jobs.items() for part in (name, *pair)]
    with subprocess.Popen(
        # With -P, no file of the current folder, which may be a checkpoint, is imported.
        [sys.executable, "-P", "-m", f"{__package__}.unpickler", *arguments],
        pass_fds=[descriptor for pair in jobs.values() for descriptor in pair],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    ) as child:
        try:
            while (said := _last_words(child)) is None:
                sizes = [[os.fstat(each).st_size for each in pair] for pair in jobs.values()]
                on_progress(sum(map(min, sizes)), sum(size for size, _ in sizes))
        finally:
            child.kill()
    if child.returncode < 0 or (child.returncode and not said):
        raise PulsenetError(
            f"Torch was stopped (status {child.returncode}) while it read {next(iter(jobs))}. "
            "Check that the checkpoint is written in full, and that it fits in memory."
        )
    if child.returncode:
        raise PulsenetError(said)


def _last_words(child: "subprocess.Popen[bytes]") -> str | None:
    """The child's last line on stderr, or None while it runs."""
    try:
        _, errors = child.communicate(timeout=_POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return errors.decode(errors="replace").strip().rpartition("\n")[2]
