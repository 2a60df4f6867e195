"""A node's peak memory against the model's size, on synthetic BF16 weights.

    python benchmarks/memory.py [GB:TENSORS ...] [--folder DIR]

For each model, a trainer publishes it and two steps, while a peer joins and follows. It needs
about nine times the model's size on disk.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from nodes import print_table, running

LIMIT_BYTES = 500e6
BLOCK_WEIGHTS = 1 << 24
SHARE_CHANGED = 0.005


def write_model(path: Path, weights: int, tensors: int, step: int) -> None:
    each = weights // tensors
    header = {
        f"model.layers.{n // 1000}.mlp.experts.{n % 1000}.down_proj.weight": {
            "dtype": "BF16",
            "shape": [each, 1],
            "data_offsets": [2 * each * n, 2 * each * (n + 1)],
        }
        for n in range(tensors)
    }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    floats = np.random.default_rng(0).normal(0, 0.02, 2 * BLOCK_WEIGHTS).astype(np.float32)
    pool = (floats.view(np.uint32) >> 16).astype(np.uint16)
    pool[np.random.default_rng(step).random(pool.size) < SHARE_CHANGED / 2] ^= 1
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for number, start in enumerate(range(0, each * tensors, BLOCK_WEIGHTS)):
            # Each block starts elsewhere in the pool, so that no two segments are the same.
            file.write(pool[101 * number :][: min(BLOCK_WEIGHTS, each * tensors - start)].data)


def measure(gigabytes: float, tensors: int, folder: Path) -> tuple[str, ...]:
    model = folder / "model.safetensors"
    with (
        running(folder / "trainer", "serve") as trainer,
        running(folder / "peer", "join", trainer.run("invite")["ticket"]) as peer,
    ):
        for step in range(3):
            write_model(model, int(gigabytes * 1e9 / 2), tensors, step)
            peer.run("wait", "--version", trainer.run("publish", model)["version"])
        peaks = trainer.peak_bytes(), peer.peak_bytes()
    cells = (f"{peak / 1e6:.0f} MB" for peak in peaks)
    return f"{gigabytes:g} GB", f"{tensors:,}", *cells, f"{max(peaks) / LIMIT_BYTES:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=["0.3:300", "4:300", "0.3:140000"])
    parser.add_argument("--folder", type=Path, help="where the nodes keep their data")
    arguments = parser.parse_args()
    rows = [("Model", "Tensors", "Trainer", "Peer", "Share of 500 MB")]
    for gigabytes, tensors in (model.split(":") for model in arguments.models):
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            rows.append(measure(float(gigabytes), int(tensors), Path(folder)))
    print_table(rows)


if __name__ == "__main__":
    main()
