"""The commands with which a trainer signs earlier weights again."""

import dataclasses
import time
from typing import Annotated

from typer import Argument

from pulsenet._client.connection import BRIEF_STARTUP_SECONDS, Client
from pulsenet._client.publication import published
from pulsenet._format import control
from pulsenet._format.record import check_version
from pulsenet_cli.config.options import DataDir, Json
from pulsenet_cli.output import phrases, terminal


def rollback(
    version: Annotated[int, Argument(help="The version to go back to, from `pulsenet log`.")],
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Publish an earlier version again. It keeps its step and labels, under the next number."""
    request, began = control.Rollback(check_version(version)), time.perf_counter()
    with terminal.ProgressBar() as bar:
        client = Client(data_dir, bar.show, terminal.note)
        reply = client.call(request, control.Publication, startup=BRIEF_STARTUP_SECONDS)
    done = published(reply.record, time.perf_counter() - began)
    made = phrases.version(done.version, done.step, done.hash)
    lines = [f"Published version {version} again as {made}.", *phrases.outcome(done)]
    terminal.result(as_json, {**dataclasses.asdict(done), "restores": version}, lines)


def recover(data_dir: DataDir = None, as_json: Json = False) -> None:
    """Let a trainer go on after a fork, or a lost or restored folder.

    It asks its peers, then signs the newest weights again under a far higher version number.
    """
    with terminal.ProgressBar() as bar:
        client = Client(data_dir, bar.show, terminal.note)
        reply = client.call(control.Recover(), control.Recovered, startup=BRIEF_STARTUP_SECONDS)
    fields: dict[str, object] = dict.fromkeys(("version", "step", "hash", "restores"))
    line = "The newest weights cannot be had, so the next publish will be the recovery, sent whole."
    if record := reply.record:
        state = record.state.hex()
        fields.update(
            version=record.version, step=record.step, hash=state, restores=record.restores
        )
        line = (
            f"Recovered. Version {record.restores} is now "
            f"{phrases.version(record.version, record.step, state)}."
        )
    terminal.result(as_json, fields, [line])
