"""The Python API. Every call blocks, needs no event loop, and talks to the node in `data_dir`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from pulsenet._checkpoint.selection import select
from pulsenet._checkpoint.source import open_all
from pulsenet._client import publishing, reading, waiting
from pulsenet._client.connection import STARTUP_SECONDS, Client
from pulsenet._client.publishing import Published
from pulsenet._disk import files
from pulsenet._errors import PulsenetError, UsageError
from pulsenet._format import control
from pulsenet._format.record import check_version
from pulsenet._wording import listed

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class VersionInfo:
    """What the publisher signed about a version."""

    version: int
    step: int | None
    hash: str
    labels: dict[str, str]
    superseded: bool  # A later version has gone back to this step, or to an earlier one.


class _Handle:
    def __init__(self, data_dir: AnyPath | None = None) -> None:
        self._client = Client(data_dir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Leaves the node running."""

    def lookup(self, version: int) -> VersionInfo:
        """Tie a version, such as the one that made a rollout, to its step."""
        request = control.Lookup(check_version(version))
        found = self._client.call(request, control.Found, startup=STARTUP_SECONDS)
        record = found.record
        return VersionInfo(
            version=record.version,
            step=record.step,
            hash=record.state.hex(),
            labels=record.labels,
            superseded=found.superseded,
        )


class Publisher(_Handle):
    """Publishes through the node that `pulsenet serve` runs in `data_dir`."""

    def __init__(self, data_dir: AnyPath | None = None) -> None:
        super().__init__(data_dir)
        # Better now than after the first step of training.
        status = self._client.call(control.GetStatus(), control.Status, startup=STARTUP_SECONDS)
        if status.role != "trainer":
            raise PulsenetError(
                f"{self._client.data_dir} belongs to a peer, which cannot publish. "
                "Give the folder of the node that `pulsenet serve` runs."
            )

    def publish(
        self,
        weights: "Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | AnyPath",
        *,
        step: int | None = None,
        dtype: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Published:
        """Make the next version, and return once it is durable and announced.

        `dtype` is "bf16", "fp16" or "fp32", and casts floats of 16 bits or more on the way.
        """
        with files.explained():
            if isinstance(weights, str | os.PathLike):
                if dtype is not None:
                    raise UsageError("A folder is published byte for byte. Leave `dtype` out.")
                paths, left_out = select(files.given_path(weights))
                if left_out:
                    self._client.show_note(
                        f"Left out of the version: {listed([*map(repr, left_out)])}."
                    )
                open_files = partial(open_all, paths)
            else:
                from pulsenet._client.snapshot import snapshot

                open_files = partial(snapshot, weights, dtype)
            return publishing.publish(self._client, open_files, step, labels or {}, STARTUP_SECONDS)

    def wait(
        self,
        version: int | None = None,
        *,
        fleet: float | None = None,
        min_peers: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Return `version`, by default the head, once enough inference peers have it or a later.

        That is the share `fleet` of them, and at least `min_peers`. With neither, it is all.
        """
        share = 1.0 if fleet is None and min_peers is None else fleet
        return waiting.wait(self._client, version, timeout, share, min_peers)


class Subscriber(_Handle):
    """Takes weights from the node that `pulsenet join` runs in `data_dir`."""

    def sync(
        self, weights: "Module | Mapping[str, Tensor]", *, timeout: float | None = None
    ) -> int:
        """Write the node's newest verified version into the tensors, and return its number.

        It waits only while the node has no version. Do not run the model meanwhile.
        """
        from pulsenet._client.loading import Destination

        destination = Destination(weights)
        try:
            with files.explained():
                read = reading.read_version(self._client, None, timeout, True, destination.load)
        except PulsenetError as error:
            if destination.is_touched:
                raise type(error)(f"{error} The tensors are half updated: sync again.") from error
            raise
        return read.version

    def wait(self, version: int | None = None, *, timeout: float | None = None) -> int:
        """Return the node's version, once that is `version` or later. The default is the head."""
        return waiting.wait(self._client, version, timeout)
