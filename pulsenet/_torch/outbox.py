"""The files of the next version, made from tensors, and kept from one step to the next."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch

from pulsenet._errors import UsageError
from pulsenet._format.hashing import digest
from pulsenet._torch import assembly, metadata
from pulsenet._torch.ranks import Ranks
from pulsenet._torch.snapshot import MemoryFile, Snapshot
from pulsenet._torch.weights import ADAPTER_FILE, MODEL_FILE, Weights, collect, is_stream

T = TypeVar("T")


class Outbox:
    def __init__(self, ranks: Ranks, mirror: bool) -> None:
        self._ranks, self._mirror = ranks, mirror
        self._snapshot: Snapshot | None = None
        self._file_name = MODEL_FILE
        self._metadata_files: dict[str, MemoryFile] = {}
        self._outline: object = None  # What the metadata files were made from.

    def take(self, given: Any, cast: str | None, tokenizer: Any, as_adapter: bool) -> None:
        """Snapshot the tensors, which may then change. Call it only while nothing is being sent."""
        ranks, weights = self._ranks, Weights({})

        def plan() -> bytes:
            nonlocal weights
            weights = self._collect(given, cast, as_adapter)
            if not (self._snapshot and self._snapshot.fits(weights, cast)):
                self._snapshot = self._outline = None  # Never two at once.
                self._snapshot = Snapshot(weights, cast, ranks.rank, ranks.count, self._mirror)
            if ranks.is_first:
                self._describe(weights, tokenizer, cast)
            return digest(self._snapshot.prefix) if ranks.count > 1 else b""

        with torch.inference_mode(False), torch.no_grad():
            if len(set(ranks.on_each(plan))) > 1:
                raise UsageError(
                    "The ranks have tensors of different names, shapes or dtypes, so nothing is "
                    "published. Give the same model on every rank."
                )
            assert self._snapshot
            ranks.on_each(partial(self._snapshot.take, weights))

    def send(self, publish: Callable[[dict[str, int]], T]) -> T:
        """Hand the files to `publish` on the first rank. Every rank must call this."""
        assert self._snapshot
        others = {name: file.descriptor for name, file in self._metadata_files.items()}
        return assembly.lend(
            self._ranks, self._snapshot, lambda file: publish({**others, self._file_name: file})
        )

    def _collect(self, given: Any, cast: str | None, as_adapter: bool) -> Weights:
        if is_stream(given) and self._snapshot and not self._snapshot.is_streamed:
            self._snapshot = None  # The stream's copies take its place.
        last = self._snapshot if is_stream(given) else None
        with last.refilling() if last else nullcontext() as keep:
            return collect(given, cast, as_adapter, self._ranks.rank, keep)

    def _describe(self, weights: Weights, tokenizer: Any, cast: str | None) -> None:
        self._file_name = ADAPTER_FILE if weights.adapter_config else MODEL_FILE
        if (outline := metadata.outline(weights, tokenizer)) != self._outline:
            files = metadata.metadata_files(weights, tokenizer, cast)
            self._metadata_files = {name: MemoryFile(data) for name, data in files.items()}
            self._outline = outline
