"""Printing: results to stdout, and all else to stderr, with control characters escaped."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

from pulsenet._format.control import Progress, printable
from pulsenet._os.pool import OnProgress
from pulsenet._wording import size

if TYPE_CHECKING:
    import rich.progress

_BAR_AFTER_SECONDS = 0.5
_LINE_EVERY_SECONDS = 10  # A file gets lines of progress, since no bar can be drawn there.
_MUTED_LIBRARIES = "libp2p", "httpx", "httpcore", "zeroconf"  # The node logs their failures itself.

_is_log_json = False


def say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def note(*lines: str) -> None:
    if _is_log_json:
        _write(_entry("error" if it.startswith("Error:") else "info", it, {}) for it in lines)
    else:
        _write(map(printable, lines))


def result(as_json: bool, fields: Mapping[str, object], lines: Iterable[str]) -> None:
    if as_json:
        print(json.dumps(fields), flush=True)
    else:
        say(*lines)


def describe(progress: Progress) -> str:
    amount = f": {size(progress.done)} of {size(progress.total)}" if progress.total else ""
    return progress.activity + amount


def start_logging(log_format: str = "text") -> None:
    """Send the log to stderr. With "json", each line is an object, notes and errors included."""
    global _is_log_json
    _is_log_json = log_format == "json"
    logging.getLogger().addHandler(_Log())
    logging.captureWarnings(True)
    for name in "pulsenet", "pulsenet_daemon":
        logging.getLogger(name).setLevel(logging.INFO)


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name.partition(".")[0] in _MUTED_LIBRARIES:
            return
        message, trace = record.getMessage(), ""
        if record.exc_info:
            trace = logging.Formatter().formatException(record.exc_info)
        if _is_log_json:
            fields = getattr(record, "figures", {}) | ({"traceback": trace} if trace else {})
            _write([_entry(record.levelname.lower(), message, fields)])
        else:
            # A traceback is indented, so that no text in it can pass for a line of the log.
            indented = (f"  {line}" for line in trace.splitlines())
            note(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}", *indented)


def _entry(level: str, message: str, fields: Mapping[str, object]) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level, "message": message, **fields})


def _write(lines: Iterable[str]) -> None:
    with suppress(OSError):  # A closed log must not stop the node.
        print("".join(f"{line}\n" for line in lines), end="", file=sys.stderr, flush=True)


class ProgressBar:
    """Progress on stderr. It appears only if the work lasts, and is erased at the end."""

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None
        self._due: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.show(None)

    def watch(self, activity: str) -> OnProgress:
        return lambda done, total: self.show(Progress(activity, done, total))

    def show(self, progress: Progress | None) -> None:
        now, is_terminal = time.monotonic(), sys.stderr.isatty() and not _is_log_json
        if progress is None:
            if self._bar:
                self._bar.stop()
            self._bar = self._due = None
        elif self._due is None:
            self._due = now + (_BAR_AFTER_SECONDS if is_terminal else _LINE_EVERY_SECONDS)
        elif now >= self._due and is_terminal:
            self._draw(progress)
        elif now >= self._due:
            note(describe(progress))
            self._due = now + _LINE_EVERY_SECONDS

    def _draw(self, progress: Progress) -> None:
        import rich.console
        import rich.progress

        if self._bar is None:
            self._bar = rich.progress.Progress(
                rich.progress.TextColumn("{task.description}", markup=False),
                rich.progress.BarColumn(),
                rich.progress.DownloadColumn(),
                rich.progress.TransferSpeedColumn(),
                rich.progress.TimeRemainingColumn(compact=True),
                console=rich.console.Console(file=sys.stderr),
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task(progress.activity)
            self._bar.start()
        task = self._bar.tasks[0]
        if task.description != progress.activity:
            self._bar.reset(task.id, description=progress.activity)
        self._bar.update(task.id, completed=progress.done, total=progress.total)
