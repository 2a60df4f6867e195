"""Write a checkpoint where a user asked for it: all of it, verified, or nothing."""

import os
import shutil
from pathlib import Path

from pulsenet._checkpoint.draft import Draft, Make
from pulsenet._errors import PulsenetError
from pulsenet._format.layout import Layout
from pulsenet._os import files
from pulsenet._os.pool import OnProgress


def check_vacant(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise PulsenetError(f"{path} already exists. Name a new place.")


def write_checkpoint(
    path: Path,
    layout: Layout,
    state: bytes,
    make: Make,
    on_progress: OnProgress,
    *,
    as_file: bool = False,
) -> None:
    # An empty folder is filled rather than replaced: it may be a mount point, or someone's cwd.
    filling = path.is_dir()
    unfinished = files.hidden(path if filling else path.parent)
    try:
        draft = Draft(unfinished, layout)
        draft.fill(make, on_progress, only_try=True)
        draft.finish(state)
        if filling:
            for entry in list(unfinished.iterdir()):
                entry.rename(path / entry.name)
        else:
            (unfinished / layout.files[0].name if as_file else unfinished).rename(path)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
