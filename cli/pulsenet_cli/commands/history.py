"""The commands that look at what a node stores."""

import time
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from pulsenet._client.connection import Client
from pulsenet._errors import PulsenetError
from pulsenet._format import control
from pulsenet._format.record import Record
from pulsenet._wording import size
from pulsenet_cli.config.options import DataDir, Json
from pulsenet_cli.output import phrases, terminal
from pulsenet_cli.output.tables import table
from pulsenet_daemon.trainer.watch.readiness import users_labels

_RECORDS_PER_PAGE = 1000


def log(
    last: Annotated[int | None, Option(metavar="N", min=1, help="Only the newest N.")] = None,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """List the versions that this node knows, oldest first."""
    client, records = Client(data_dir), list[Record]()
    while limit := min(_RECORDS_PER_PAGE, last - len(records) if last else _RECORDS_PER_PAGE):
        request = control.GetLog(records[-1].version - 1 if records else None, limit)
        if not (page := client.call(request, control.Log).records):
            break
        records += page
    records.reverse()
    heading = "VERSION", "STEP", "PUBLISHED", "HASH", "CHANGED", "PATCH", "", ""
    lines = table([heading, *map(_row, records)]) if records else ["Nothing is published yet."]
    terminal.result(as_json, {"versions": list(map(_entry, records))}, lines)


def _row(record: Record) -> tuple[object, ...]:
    return (
        record.version,
        record.step,
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(record.time // 1000, 2**35))),
        record.state.hex()[:12],
        phrases.share(record.changed, record.total),
        size(record.patch_bytes),
        ", ".join(_marks(record)),
        " ".join(users_labels(record.labels)),
    )


def _marks(record: Record) -> Iterator[str]:
    if record.restores or record.is_recovery:
        kind = "recovery" if record.is_recovery else "rollback"
        yield f"{kind} of {record.restores}" if record.restores else kind
    if record.anchor:
        yield "anchor"
    if not record.exact:
        yield f"inexact ({record.residual:,} off by up to {record.residual_max:.3g})"
    if record.nonfinite:
        yield f"{record.nonfinite:,} NaN or Inf"


def _entry(record: Record) -> dict[str, object]:
    keys = "version", "step", "labels", "patch_bytes", "dense_bytes", "changed", "total", "anchor"
    return {key: getattr(record, key) for key in keys} | {
        "hash": record.state.hex(),
        "time": record.time / 1000,
        "exact": record.exact,
        "residual": record.residual,
        "residual_max": record.residual_max,
        "nonfinite": record.nonfinite,
        "restores": record.restores,
        "recovery": record.is_recovery,
    }


def verify(
    repair: Annotated[bool, Option("--repair", help="Repair, then check again.")] = False,
    data_dir: DataDir = None,
    as_json: Json = False,
) -> None:
    """Hash everything on disk again. Exits 1 if damage remains."""
    with terminal.ProgressBar() as bar:
        checked = Client(data_dir, bar.show).call(control.Verify(repair), control.Verified)
    found, remaining = checked.found, checked.remaining
    lines = [f"Repaired: {item}" for item in found if item not in remaining]
    lines += [f"Damaged: {item}" for item in remaining]
    terminal.result(as_json, {"found": found, "remaining": remaining}, lines or ["All is sound."])
    if remaining:
        next_step = "`pulsenet status` says why" if repair else "Run `pulsenet verify --repair`"
        raise PulsenetError(f"Damage remains. {next_step}.")
