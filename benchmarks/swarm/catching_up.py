"""The bytes that a peer needs when it is far behind on a real trace. On loopback."""

import shutil
from trace import WEIGHTS_FILE, advance, checkout, last_step, tensors

import pulsenet
from nodes import TIMEOUT_SECONDS, running
from swarm.bench import Options, Tables, scratch
from swarm.fleet import check_files


def catch_up(options: Options) -> Tables:
    trace, head = options.trace, last_step(options.trace)  # Version N is the trace's step N - 1.
    with scratch(options) as folder, running(folder / "trainer", "serve") as trainer:
        checkpoint, ticket = folder / "checkpoint", trainer.run("invite")["ticket"]
        checkout(trace, 0, checkpoint)
        weights = tensors(checkpoint / WEIGHTS_FILE, "r+")
        publisher = pulsenet.Publisher(trainer.data_dir)

        def publish(step: int) -> int:
            advance(weights, trace, range(step, step + 1))
            return publisher.publish(checkpoint, step=step).patch_bytes

        def visit(name: str, version: int, *arguments: str) -> int:
            """Run a peer until it has `version`, and give the bytes that it received."""
            with running(folder / name, "join", ticket, *arguments) as peer:
                pulsenet.Subscriber(peer.data_dir).wait(version, timeout=TIMEOUT_SECONDS)
                received = peer.run("status")["bytes_received"]
                check_files(peer, checkpoint)
                return received

        dense, stops, patches = publisher.publish(checkpoint).dense_bytes, [1, head // 2], {}
        for version in range(1, head):
            if version in stops:
                visit(f"peer-{version}", version)
            patches[version + 1] = publish(version)

        rows = [("Stopped at version", "Steps behind", "Their patches", "Received", "Share")]
        for stop in stops:
            missed = sum(size for version, size in patches.items() if version > stop)
            received = visit(f"peer-{stop}", head)
            figures = (f"{figure:,}" for figure in (stop, head - stop, missed, received))
            rows.append((*figures, f"{received / missed:.3f}"))
        yield "a peer restarts far behind. Target: a share of at most 0.4, from version 1.", rows

        publish(head)
        seed = shutil.copytree(trace / "base", folder / "seed")
        received = visit("seeded", head + 1, f"--seed={seed}")
        yield (
            f"a new peer joins {head} steps in, with version 1 as `--seed`. Target: under 3%.",
            [
                ("Dense size", "Received", "Share"),
                (f"{dense:,}", f"{received:,}", f"{received / dense:.2%}"),
            ],
        )
