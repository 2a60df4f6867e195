"""What `analyze` foretells is what a real node sends, and what it then finds in its history."""

import json

import numpy as np

from checkpoints import write_safetensors
from pulsenet import Publisher

KEYS = "changed", "total", "patch_bytes", "dense_bytes"


def figures(steps):
    return [[step[key] for key in KEYS] for step in steps]


def test_analyze_agrees_with_publish_and_with_the_nodes_history(shell):
    random, folders = np.random.default_rng(0), []
    weights = random.normal(0, 0.02, 50_000).astype("<f4")
    for step in range(3):
        weights += random.normal(0, 1e-6, weights.size)
        folders.append(folder := shell.folder / "run" / f"checkpoint-{step}")
        write_safetensors(folder / "model.safetensors", {"w": ("F32", [50_000], weights.tobytes())})
        (folder / "config.json").write_text(json.dumps({"dtype": "float32", "step": step}))
    foretold = json.loads(shell.run("analyze", "run", "--json").stdout)

    shell.start("trainer", "serve", "--role", "trainer", "--anchor-every", 1)
    assert "has no version" in shell.on("trainer", "analyze", status=1).stderr
    with Publisher(shell.folder / "trainer") as publisher:
        for dtype, view in (None, foretold), ("bf16", foretold["bf16"]):
            sent = [vars(publisher.publish(folder, dtype=dtype)) for folder in folders]
            assert figures(view["steps"]) == figures(sent[1:])

    history = shell.on("trainer", "analyze", "--json")
    steps = json.loads(history.stdout)["steps"]
    assert "no longer kept" in history.stderr
    assert [(step["old"], step["new"]) for step in steps] == [
        (f"version {number}", f"version {number + 1}") for number in range(6 - len(steps), 6)
    ]
    assert figures(steps[-1:]) == figures(sent[-1:])
    assert "budget" not in history.stdout

    with Publisher(shell.folder / "trainer") as publisher:
        rationed = vars(publisher.publish(folders[0], dtype="bf16", top_k=0.001))
    history = shell.on("trainer", "analyze", "--last", 2, "--json", "--html", "report.html")
    found = json.loads(history.stdout)
    assert figures(found["steps"]) == figures([rationed])
    assert found["level"] == "inexact" and "A budget held changes back" in found["verdict"]
    assert "A budget held changes back" in (shell.folder / "report.html").read_text()
