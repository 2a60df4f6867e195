"""All that happens in a schedule, as a digest, and the first thing that goes wrong."""

import hashlib
import logging
import traceback
from contextlib import contextmanager
from unittest import mock

import trio


class Trace(logging.Handler):
    def __init__(self, folder, clock, verbose):
        super().__init__()
        self._folder, self._now, self._verbose = bytes(folder), clock.steady.current_time, verbose
        self.digest, self.failure, self.scope = hashlib.sha256(), None, trio.CancelScope()

    def absorb(self, label, data=b""):
        entry = f"{self._now()} {label} ".encode() + data
        self.digest.update(entry.replace(self._folder, b""))

    def note(self, text):
        self.absorb(text)
        self._show(text)

    def fail(self, text):
        """It does not raise, since the node's code might catch that."""
        self.failure = self.failure or f"at {self._now():.2f} s, {text}"
        self.scope.cancel()

    def fail_by(self, error):
        self.fail("an unexpected exception:\n" + "".join(traceback.format_exception(error)))

    @contextmanager
    def reading_logs(self):
        level = logging.INFO if self._verbose else logging.WARNING
        root, before = logging.root, logging.root.level
        with mock.patch.object(root, "handlers", [self]):
            root.setLevel(level)
            try:
                yield
            finally:
                root.setLevel(before)

    def emit(self, record):
        self._show(f"    {record.getMessage()}")
        if record.exc_info:
            self.fail_by(record.exc_info[1])

    def _show(self, text):
        if self._verbose:
            print(f"{self._now():8.3f} {text}")
