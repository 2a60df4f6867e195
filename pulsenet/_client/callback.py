"""Publish from a transformers `Trainer`, and so from TRL's trainers."""

from concurrent.futures import Future
from typing import Any, Unpack

from transformers import TrainerCallback

from pulsenet._client.connection import log
from pulsenet._client.handle import AnyPath
from pulsenet._client.publication import Published
from pulsenet._client.publisher import Lora, Publisher
from pulsenet._errors import UsageError
from pulsenet._views.budget.options import BudgetOptions, check_budget
from pulsenet._views.cast.rules import parse_dtype


class PublishCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model as training begins, every `every` steps, and as it ends.

    `publisher` is a `Publisher`, or the data folder of a running node. Sending overlaps the next
    step. With `fleet`, training instead waits until that share of the fleet has each version.
    `budget` goes to each `Publisher.publish`.
    """

    def __init__(
        self,
        publisher: Publisher | AnyPath | None = None,
        *,
        every: int = 1,
        dtype: str | None = "bf16",
        lora: Lora = "merged",
        fleet: float | None = None,
        timeout: float | None = 600,
        **budget: Unpack[BudgetOptions],
    ) -> None:
        if not (isinstance(every, int) and every >= 1):
            raise UsageError(f"`every` is a number of steps, 1 or more, not {every!r}.")
        self._given, self._every, self._dtype = publisher, every, parse_dtype(dtype)
        self._lora, self._fleet, self._timeout = lora, fleet, timeout
        # The checked globs are kept, since those given may be a generator.
        self._budget: BudgetOptions = {**budget, "keep_exact": check_budget(**budget).keep_exact}
        self._publisher: Publisher | None = None
        self._last: tuple[int, Future[Published]] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        given = self._given
        # Only now has the Trainer set torch.distributed up, and restored any checkpoint.
        self._publisher = self._publisher or (
            given if isinstance(given, Publisher) else Publisher(given)
        )
        if self._fleet is not None and state.is_world_process_zero:
            log.warning("Training begins once the fleet has the model. Peers need `pulsenet join`.")
        self._publish(state.global_step, trainer).result()

    def on_step_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        if state.global_step % self._every == 0:
            self._publish(state.global_step, trainer)

    def on_train_end(self, args: Any, state: Any, control: Any, **trainer: Any) -> None:
        assert self._publisher and self._last
        step, outcome = self._last
        best = state.best_global_step if args.load_best_model_at_end else None
        if (final := best or state.global_step) != step:
            outcome = self._publish(final, trainer)
        if not (published := outcome.result()).exact and state.is_world_process_zero:
            log.warning(
                f"The budget leaves {published.residual:,} of the peers' weights different from "
                "the trained ones. To send them, publish the model with exact=True."
            )
        if self._publisher is not self._given:
            self._publisher.close()
        self._publisher = None

    def _publish(self, step: int, trainer: dict[str, Any]) -> Future[Published]:
        publisher = self._publisher
        assert publisher
        outcome = publisher.publish(
            trainer["model"],
            step=step,
            dtype=self._dtype,
            tokenizer=trainer.get("processing_class"),
            lora=self._lora,
            block=False,
            **self._budget,
        )
        self._last = step, outcome
        if self._fleet is not None:
            version = outcome.result().version
            publisher._ranks.on_first(
                lambda: publisher.wait(version, fleet=self._fleet, timeout=self._timeout)
            )
        return outcome
