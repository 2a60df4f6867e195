"""vLLM's routes for new weights. With the plug-in, a sparse step is patched in place."""

import logging
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import trio

from pulsenet._checkpoint.absences import Architecture
from pulsenet._errors import PulsenetError
from pulsenet._patch.delta import NoDeltaError
from pulsenet._wording import listed
from pulsenet_daemon.engines.client import EngineClient, RejectedError
from pulsenet_daemon.engines.compatibility import HEAD, Build, Head
from pulsenet_daemon.engines.deltas import DeltaFiles
from pulsenet_daemon.engines.engine import Version
from pulsenet_daemon.engines.http_engine import FAILED, HttpEngine, Patch, Reading
from pulsenet_daemon.engines.origin import Start
from pulsenet_daemon.settings import Settings

log = logging.getLogger("pulsenet.node")

_IF_ABSENT = "Give the URL of a vLLM server that was started with VLLM_SERVER_DEV_MODE=1."
_PLUG_IN = "pulsenet.vllm.Worker"
_RELOADABLE = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral"),
    *("runai_streamer", "modelexpress"),
)
_MOST_REFUSALS = 3  # In a row, after which the plug-in is not asked again.
_STAGING_POLL_SECONDS = 0.02
_TIME = re.compile(r"\d{19}")


class _WeightInfo(msgspec.Struct):
    weight_version: str | None


class _Paused(msgspec.Struct):
    is_paused: bool


class _Sleeping(msgspec.Struct):
    is_sleeping: bool


class _Parallel(msgspec.Struct):
    world_size: int = 1
    data_parallel_size: int = 1
    worker_extension_cls: str = ""


class _Model(msgspec.Struct):
    model: str


class _Load(msgspec.Struct, frozen=True):
    load_format: str = "auto"


class _Setup(msgspec.Struct):
    model_config: _Model
    parallel_config: _Parallel
    load_config: _Load = _Load()
    instance_id: str = ""  # When it started, in nanoseconds.


class _ServerInfo(msgspec.Struct):
    vllm_config: _Setup


class _Answer(msgspec.Struct):
    """One rank's answer. The plug-in never raises, since that puts replies out of step."""

    error: str | None = None
    is_working: bool = False
    config: dict[str, Any] = {}
    is_tied: bool | None = None
    weights: str = ""
    cwd: str = ""
    untaken: frozenset[str] = frozenset()


class _Answers(msgspec.Struct):
    results: list[_Answer]


class _DeclinedError(RejectedError):
    """The plug-in answered with an error."""


class Vllm(HttpEngine):
    def __init__(
        self, url: str, settings: Settings, owner: str, delta_files: DeltaFiles | None
    ) -> None:
        super().__init__(EngineClient("vllm", url, settings, _IF_ABSENT), settings, owner)
        self._delta_files, self._ranks, self._chances = delta_files, 1, 0
        self._tells_weights = False  # Whether this run of the engine has a plug-in that does.

    async def read(self) -> Reading:
        label = await self._label()
        is_paused = await self._is_paused()
        is_paused |= (await self.routes.get("/is_sleeping", _Sleeping)).is_sleeping
        # A new run may lack the plug-in, and a call that fails puts the ranks out of step.
        if is_paused or not (self._tells_weights and label.isdecimal()):
            return Reading(label, is_paused)
        return Reading(label, is_paused, (await self._call("pulsenet_weights"))[0].weights)

    async def meet(self) -> Start:
        setup = (await self.routes.get("/server_info?config_format=json", _ServerInfo)).vllm_config
        self.check_load_format(setup.load_config.load_format, _RELOADABLE)
        parallel, run = setup.parallel_config, setup.instance_id
        # Of data-parallel replicas only the first is heard, so a failed patch could go unseen.
        can_patch = parallel.worker_extension_cls == _PLUG_IN and parallel.data_parallel_size == 1
        self._ranks, self._chances = parallel.world_size, _MOST_REFUSALS * can_patch
        start = Start(
            setup.model_config.model, run, int(run) / 1e9 if _TIME.fullmatch(run) else None
        )
        self._tells_weights = False
        if not can_patch or await self._label() == FAILED:
            return start
        told = (await self._call("pulsenet_describe"))[0]
        self._tells_weights = bool(told.weights)
        head: Head | None = None if told.is_tied is None else "copy" if told.is_tied else "own"
        folder = Path(told.cwd, start.model)
        model = str(folder) if told.cwd and folder.is_dir() else start.model
        return start._replace(model=model, config=told.config, head=head)

    async def prepare(self, new: Version, build: Build, previous: Version | None) -> Patch | None:
        if self._ranks > 1 and await self._label() == FAILED:
            raise PulsenetError(
                f"The engine {self.name} needs a restart: a load has failed, and its ranks now "
                "answer out of step. It stays paused. Its log has the cause."
            )
        if not ((files := self._delta_files) and self._chances):
            return None
        files.want(self.name, previous, new)
        if not previous:
            return None
        try:
            untaken = await self._stage(files, previous, new)
        except (NoDeltaError, _DeclinedError, OSError) as error:
            self._chances -= isinstance(error, _DeclinedError)
            log.info("Version %d goes to %s whole. %s", new.record.version, self.name, error)
            return None
        self._chances = _MOST_REFUSALS
        # A head that the engine has tied changes with the embedding.
        untaken -= {name for name in untaken if name.endswith(HEAD) and build.head == "copy"}
        can_patch = not untaken or await self._can_skip(untaken, new)
        return partial(self._patch, files, new) if can_patch else None

    async def _can_skip(self, untaken: frozenset[str], new: Version) -> bool:
        """Whether no answer depends on these. If one may, the engine's own loader must decide."""
        model = await trio.to_thread.run_sync(Architecture.read, new.folder.text)
        can_skip = all(map(model.is_draft, untaken))
        log.log(
            logging.INFO if can_skip else logging.WARNING,
            "Version %d changes %s, which no rank of %s takes. %s",
            *(new.record.version, listed(untaken, most=2), self.name),
            "Only a draft model could use that." if can_skip else "It goes there whole.",
        )
        return can_skip

    async def pause(self) -> None:
        # The default aborts the running requests. It waits for the batch under way.
        await self.routes.post("/pause?mode=keep&clear_cache=true", None, self._seconds)

    async def reload(self, path: Path, label: str) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self.seen(path))}}
        try:
            await self.routes.post("/collective_rpc", call, self._seconds)
        except RejectedError:
            with suppress(PulsenetError):  # The label outlasts a restart of this node.
                await self._name(FAILED)
            raise
        await self._name(label)

    async def resume(self) -> None:
        if not await self._is_paused():
            raise PulsenetError(
                f"The engine {self.name} was resumed or restarted in the middle of a switch. "
                "Let nothing but this node switch it."
            )
        await self.routes.post("/resume")

    async def _stage(self, files: DeltaFiles, old: Version, new: Version) -> frozenset[str]:
        """Have the ranks check the delta while they serve. Return the tensors that none takes."""
        async with files.between(old, new) as file:
            answers = await self._call(
                "pulsenet_stage",
                changes=str(self.seen(file.path)),
                digest=file.digest.hex(),
                folder=str(self.seen(old.folder.path)),
                base=old.record.state.hex(),
                target=new.record.state.hex(),
            )
            with trio.move_on_after(self._seconds):
                while any(answer.is_working for answer in answers):
                    await trio.sleep(_STAGING_POLL_SECONDS)
                    answers = await self._call("pulsenet_check")
                return frozenset.intersection(*(answer.untaken for answer in answers))
        raise _DeclinedError("The plug-in took too long.")

    async def _patch(self, files: DeltaFiles, new: Version, label: str) -> None:
        chances, self._chances = self._chances, 0  # If this fails, the next try is a reload.
        await self._call("pulsenet_apply")
        self._chances = chances
        files.want(self.name, new)
        await self._name(label)

    async def _call(self, method: str, **arguments: str) -> list[_Answer]:
        call = {"method": method, "kwargs": arguments}
        answers = (await self.routes.ask("/collective_rpc", call, _Answers, self._seconds)).results
        if error := next((answer.error for answer in answers if answer.error), None):
            raise _DeclinedError(f"The plug-in says: {error:.300}")
        return answers

    async def _label(self) -> str:
        return (await self.routes.get("/weight_info", _WeightInfo)).weight_version or ""

    async def _is_paused(self) -> bool:
        return (await self.routes.get("/is_paused", _Paused)).is_paused

    async def _name(self, label: str) -> None:
        await self.routes.post("/update_weight_version", {"new_version": label})

    @property
    def _seconds(self) -> float:
        return self.settings.engine_seconds
