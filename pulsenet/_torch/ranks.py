"""The processes that publish together: those of torch.distributed, or this one alone.

They talk on a gloo group of their own, so a background thread never disturbs the training's.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar, cast

from pulsenet._errors import PulsenetError
from pulsenet._format.control import Failure

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

log = logging.getLogger("pulsenet")

_SILENT_SECONDS = 10


class Ranks:
    def __init__(self, collective: bool) -> None:
        self._torch: Any = sys.modules.get("torch.distributed") if collective else None
        self.rank, self.count, self._group = 0, 1, None
        if self._torch and self._torch.is_available() and self._torch.is_initialized():
            self.rank, self.count = self._torch.get_rank(), self._torch.get_world_size()
        if self.count > 1:
            with _in_touch():
                self._group = self._torch.new_group(backend="gloo")

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If `work` fails on any, this raises on all."""
        if self.count == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._tell(error)
            raise
        results = self._exchange(result)
        for rank, each in enumerate(results):
            if isinstance(each, Failure):
                raise Failure(each.kind, f"On rank {rank}: {each.message}").error()
        return results

    def on_first(self, work: Callable[[], T]) -> T:
        return cast(T, self.on_each(work if self.is_first else lambda: None)[0])

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count if self.is_first else []
        with _in_touch():
            self._torch.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def send(self, tensor: "Tensor", rank: int) -> None:
        with _in_touch():
            self._torch.send(tensor, rank, self._group)

    def receive(self, tensor: "Tensor", rank: int) -> "Tensor":
        with _in_touch():
            self._torch.recv(tensor, rank, self._group)
        return tensor

    def close(self) -> None:
        if self._group is not None:
            with suppress(ValueError, AssertionError):  # It went with the training's own group.
                self._torch.destroy_process_group(self._group)
            self._group = None

    def _tell(self, error: Exception) -> None:
        """Send the error to the others, and log it if they are stuck in another collective."""
        expected = error if isinstance(error, PulsenetError) else PulsenetError(repr(error))
        message = "Rank %d has failed, and waits to tell the others: %s"
        alarm = threading.Timer(_SILENT_SECONDS, log.error, (message, self.rank, expected))
        alarm.start()
        try:
            with suppress(PulsenetError):
                self._exchange(Failure.of(expected))
        finally:
            alarm.cancel()

    def _exchange(self, value: object) -> list[Any]:
        values = [None] * self.count
        with _in_touch():
            self._torch.all_gather_object(values, value, self._group)
        return values


@contextmanager
def _in_touch() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise PulsenetError(
            "The ranks lost touch with each other. Every rank must make each call, and close the "
            f"Publisher before `destroy_process_group`. torch says: {error}"
        ) from error
