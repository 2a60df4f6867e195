"""The one publish that may be under way, and its error until somebody has seen it."""

import concurrent.futures.thread  # noqa: F401 (its hook must be registered before ours)
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

from pulsenet._client.publication import Published
from pulsenet._errors import PulsenetError, WaitTimeoutError
from pulsenet._format.control import Failure

_awaited = set[threading.Thread]()


def _finish_before_exit() -> None:
    """Python ends its thread pools ahead of `atexit`, and a publish under way needs some."""
    if getattr(sys, "last_type", None) is not KeyboardInterrupt:
        for thread in _awaited.copy():
            thread.join()


threading._register_atexit(_finish_before_exit)  # type: ignore[attr-defined]


class _Outcome(Future[Published]):
    is_seen = False

    def result(self, timeout: float | None = None) -> Published:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error


class Backlog:
    def __init__(self) -> None:
        self._last: _Outcome | None = None
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[], Published]) -> Future[Published]:
        """The future of `work`, which runs in a thread. Call `settle` first."""
        outcome = _Outcome()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            _awaited.discard(threading.current_thread())

        self._last = outcome
        # A daemon, so that Ctrl-C ends the process even if the node hangs.
        self._thread = threading.Thread(target=run, name="pulsenet-publish", daemon=True)
        _awaited.add(self._thread)
        self._thread.start()
        return outcome

    def join(self) -> None:
        if self._last:
            wait([self._last])

    def abandon(self) -> None:
        """Let the program end without the publish under way."""
        _awaited.difference_update({self._thread})

    def close(self) -> None:
        """Wait for the thread to end. If it frees tensors while Python exits, torch aborts."""
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def settle(self, timeout: float | None = None) -> None:
        """Wait for the publish under way, and raise its error unless the caller has had it."""
        if (last := self._last) and wait([last], timeout).not_done:
            raise WaitTimeoutError("Timed out. The last publish is still under way.")
        if last and not last.is_seen and (error := last.exception()):
            expected = error if isinstance(error, PulsenetError) else PulsenetError(repr(error))
            kind, message = (failure := Failure.of(expected)).kind, failure.message
            raise Failure(
                kind, f"The publish before this call failed. {message}"
            ).error() from error
