"""Publish a checkpoint that is on disk."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from pulsenet._checkpoint.pickles import open_converted
from pulsenet._checkpoint.selection import select
from pulsenet._client.connection import Client
from pulsenet._client.publication import Published, publish
from pulsenet._format.budget import Budget
from pulsenet._format.control import Progress
from pulsenet._views.cast.rules import parse_dtype
from pulsenet._wording import listed


def publish_folder(
    client: Client,
    path: Path,
    step: int | None,
    labels: Mapping[str, str],
    dtype: object,
    budget: Budget,
    startup: float,
    left_out: list[str] | None = None,
) -> Published:
    """Publish it. The files that stay behind are added to `left_out`, or else named in a note."""
    cast, selection = parse_dtype(dtype), select(path)
    open_files = partial(
        open_converted,
        selection.files,
        lambda done, total: client.show_progress(Progress("Converting", done, total)),
    )
    done = publish(client, open_files, step, labels, startup, cast, budget)
    if left_out is not None:
        left_out += selection.left_out
    elif selection.left_out:
        client.show_note(f"Left out of the version: {listed([*map(repr, selection.left_out)])}.")
    return done
