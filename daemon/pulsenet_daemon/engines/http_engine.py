"""The switch of an engine that has an HTTP API: check and stage, pause, load, resume, confirm.

The engine is resumed only once a load has succeeded, so it never serves mixed weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

from pulsenet._errors import BadDataError, PulsenetError
from pulsenet_daemon.engines.builds import Builds, build_in, read_config
from pulsenet_daemon.engines.client import EngineClient, RejectedError
from pulsenet_daemon.engines.compatibility import Build, Config, misfit, structure_of
from pulsenet_daemon.engines.engine import NotSwitchedError, Switched, Version
from pulsenet_daemon.settings import Settings
from pulsenet_daemon.tasks import explained

Patch = Callable[[str], Awaitable[None]]  # Given the label.

FAILED = "failed"  # The label of an engine whose load has failed.
_FINISHING_SECONDS = 1  # That a node which is told to stop gives a switch under way.


class HttpEngine(ABC):
    uses_previous = True

    def __init__(self, routes: EngineClient, settings: Settings) -> None:
        self.routes, self.name, self.settings = routes, routes.name, settings
        self._builds = Builds(settings.data_dir)
        self._told: Build | None = None

    @abstractmethod
    async def label(self) -> str:
        """Return the engine's weight version. That of a new engine is no number."""

    @abstractmethod
    async def meet(self) -> Config:
        """Return what is known of the model's config. Called for each new run of the engine."""

    @abstractmethod
    async def pause(self) -> None:
        """Pause generation, and keep the running requests."""

    @abstractmethod
    async def reload(self, path: Path, label: str) -> None:
        """Load a whole folder, and leave no prefix in the cache."""

    @abstractmethod
    async def resume(self) -> None: ...

    async def prepare(self, new: Version, previous: Version | None) -> Patch | None:
        """Return a quicker way than a reload, if there is one. The engine still serves."""
        return None

    def seen(self, path: Path) -> Path:
        """Return a path in the weights folder as the engine sees it."""
        return (self.settings.engine_path or path.parent) / path.name

    async def config_at(self, model: str) -> Config:
        """Return the config in the engine's folder, unless that is a Hub id or out of reach."""
        if self.settings.engine_path or not Path(model).is_absolute():
            return {}
        return await trio.to_thread.run_sync(read_config, Path(model))

    async def has(self, version: int | None) -> bool:
        try:
            return await self.label() == str(version)
        except RejectedError as error:
            raise PulsenetError(f"{error} See its log, and restart it.") from error

    async def switch(self, new: Version, lease: int, previous: Version | None) -> Switched:
        try:
            with explained():
                build = await self._check(new)
                patch = await self.prepare(new, previous)
        except BadDataError:
            raise
        except PulsenetError as error:
            raise NotSwitchedError(str(error)) from error
        began = trio.current_time()
        try:
            await _finishing(lambda: self._load(new, patch))
        except RejectedError as error:
            raise PulsenetError(
                f"Version {new.record.version} did not load. Check that the engine sees "
                f"{self.seen(new.folder.path).parent} (--engine-path), and restart it if this "
                f"lasts. {error}"
            ) from error
        switched = Switched(trio.current_time() - began, in_place=patch is not None)
        if not await self.has(new.record.version):
            raise PulsenetError(f"The engine {self.name} did not confirm the switch. See its log.")
        await trio.to_thread.run_sync(self._builds.keep_first, self.name, build)
        return switched

    async def _load(self, new: Version, patch: Patch | None) -> None:
        await self.pause()
        label = str(new.record.version)
        await (patch(label) if patch else self.reload(self.seen(new.folder.path), label))
        if not (patch or await new.is_untouched()):
            raise PulsenetError(
                f"{new.folder.path} changed while {self.name} loaded it. "
                "Let nothing but this node write to the weights folder."
            )
        await self.resume()

    async def _check(self, new: Version) -> Build:
        build, label = await trio.to_thread.run_sync(build_in, new.folder), await self.label()
        if not (label.isdecimal() or label == FAILED):
            await trio.to_thread.run_sync(self._builds.forget, self.name)
            self._told = None
        self._told = self._told or structure_of(await self.meet())
        running = await trio.to_thread.run_sync(self._builds.get, self.name)
        if change := misfit(running or self._told, build):
            raise PulsenetError(
                f"The engine {self.name} needs a restart: version {new.record.version} has "
                f"{change}. Start it from {self.seen(new.folder.path.with_name('current'))}."
            )
        return build


async def _finishing(work: Callable[[], Awaitable[None]]) -> None:
    """Run the work, with a moment's grace if cancelled, lest the engine stay paused."""
    scope = trio.CancelScope(shield=True)

    async def limit() -> None:
        try:
            await trio.sleep_forever()
        finally:
            scope.deadline = trio.current_time() + _FINISHING_SECONDS

    with explained():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(limit)
            with scope:
                await work()
            nursery.cancel_scope.cancel()
    await trio.lowlevel.checkpoint()
