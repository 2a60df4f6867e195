"""The paper's step at the paper's size, streamed through the codec with no node and no disk."""

import time
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from baselines import Changes, entropy_bytes, paper_bytes_of
from pulsenet import _codec
from pulsenet._os.pool import WORKERS
from speed import patches
from speed.limits import blake3_pass, seconds
from speed.models import (
    PAPER_BYTES,
    PAPER_SHARE,
    Model,
    Shapes,
    Words,
    cut,
    placed,
    shapes_of_7b,
    shares_changed,
)
from speed.section import Options, Results, Table, scratch, size


class Streamed(NamedTuple):
    size: int
    changed: int
    patch_bytes: int
    paper_bytes: int
    diffing: float
    applying: float


def section(options: Options) -> Results:
    """The codec alone at 269 MB, 3 GB and 14 GB, with the paper's 36.6 million changes."""
    old, model = _step(options)
    bound = entropy_bytes(cut(old, model.shapes), cut(model.tile, model.shapes)) / model.size
    hashing = blake3_pass(model) / model.size
    sizes = 269e6, 3e9 * options.scale, PAPER_BYTES * options.scale
    yield Table(
        f"synthetic: step {model.step} of {model.trace.name}, thinned at random from "
        f"{shares_changed(model.trace)[model.step]:.3%} of the weights to at most the paper's "
        f"{PAPER_SHARE:.3%}, and tiled into a 7B model's shapes. Whole patches are made and "
        f"replayed on {WORKERS} cores, with hashing, from memory. The bound is the untiled step's, "
        "in proportion. A pass is one core's BLAKE3 over the model.",
        [
            {
                "Model": size(run.size),
                "Changes": f"{run.changed:,}",
                "The paper's codec": size(run.paper_bytes),
                "Bound": size(bound * run.size),
                "`patch_bytes`": f"{run.patch_bytes:,}",
                "Bits a change": f"{8 * run.patch_bytes / run.changed:.2f}",
                "Paper's / ours": f"{run.paper_bytes / run.patch_bytes:.2f}",
                "Diff": f"{run.diffing:.2f} s, {run.diffing / hashing / run.size:.2f} passes",
                "Apply": f"{run.applying:.2f} s, {run.applying / hashing / run.size:.2f} passes",
            }
            for run in (stream(each, options) for each in sizes)
        ],
    )


@cache
def stream(model_bytes: float, options: Options) -> Streamed:
    (old, model), shapes = _step(options), shapes_of_7b(model_bytes)
    before, after = patches.Checkpoint(old, shapes), patches.Checkpoint(model.tile, shapes)
    base = before.manifest()
    _codec.warm()
    with scratch(options.tmpfs) as folder:
        began = time.perf_counter()
        made = patches.diff(base, before, after, folder / "patch")
        diffing = time.perf_counter() - began
        applying = seconds(lambda: patches.apply(base, before, folder / "patch", made.manifest))
    paper = paper_bytes_of(tiled_changes(old, model.tile, shapes))
    total = 2 * after.layout.weights
    return Streamed(total, made.changed, made.patch.stored_size, paper, diffing, applying)


@cache
def _step(options: Options) -> tuple[Words, Model]:
    """The real step next above the paper's share of changes, with the excess undone.

    Only a trace's second half counts: a run's first steps take as few as half the bits a change.
    """
    *_, trace, step = min(
        (share < PAPER_SHARE, abs(share - PAPER_SHARE), trace, step)
        for trace in options.all_traces
        for step, share in shares_changed(trace).items()
        if 2 * step > len(shares_changed(trace))
    )
    model = Model(trace, step - 1)
    old = model.tile.copy()
    model.advance()
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(old != model.tile))
    excess = shuffled[round(PAPER_SHARE * old.size) :]
    model.tile[excess] = old[excess]
    return old, model


def tiled_changes(old: Words, new: Words, shapes: Shapes) -> Iterator[Changes]:
    in_a_tile = np.flatnonzero(old != new)
    for tensor in placed(shapes):
        start, end = tensor.offset // 2, tensor.offset // 2 + tensor.weights
        tiles = np.arange(start // old.size, end // old.size + 1)
        where = (old.size * tiles[:, None] + in_a_tile).reshape(-1)
        where = where[slice(*where.searchsorted([start, end]))]
        yield Changes(where - start, new[where % old.size], tensor.shape[-1])
