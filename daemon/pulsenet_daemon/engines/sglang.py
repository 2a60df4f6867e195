"""SGLang's routes for new weights."""

import time
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec

from pulsenet._errors import PulsenetError
from pulsenet._os import files
from pulsenet._store.link import SGLANG
from pulsenet_daemon.engines.client import EngineClient
from pulsenet_daemon.engines.compatibility import Build
from pulsenet_daemon.engines.engine import Version
from pulsenet_daemon.engines.http_engine import HttpEngine, Reading
from pulsenet_daemon.engines.origin import Start
from pulsenet_daemon.settings import Settings

_IF_ABSENT = "Give the URL of an SGLang server, and not of a router in front of it."
_PAUSE, _CONTINUE = "/pause_generation", "/continue_generation"
_UPDATE, _STORAGE = "/update_weights_from_disk", "/hicache/storage-backend"
_RELOADABLE = "auto", "safetensors", "fastsafetensors", "layered", "mistral"


class _ModelInfo(msgspec.Struct):
    model_path: str
    weight_version: str | None
    model_type: str | None = None
    load_format: str = "auto"


class _ServerInfo(msgspec.Struct):
    model_path: str
    speculative_draft_model_path: str | None = None
    startup_time: dict[str, Any] | None = None  # The seconds that each phase took.


class _Storage(msgspec.Struct):
    hicache_storage_backend: str | None = None


class Sglang(HttpEngine):
    def __init__(self, url: str, settings: Settings, owner: str, number: int) -> None:
        """Make the driver of the node's SGLang with this number, from 1."""
        admin = _PAUSE, _CONTINUE, _UPDATE, _STORAGE
        super().__init__(EngineClient("sglang", url, settings, _IF_ABSENT, admin), settings, owner)
        self._link = settings.weights_dir / f"{SGLANG}-{number}".removesuffix("-1")
        self._first_seen: dict[str, float] = {}

    async def read(self) -> Reading:
        info = await self.routes.get("/model_info", _ModelInfo)
        is_paused = await self.routes.status("/ready") == HTTPStatus.SERVICE_UNAVAILABLE
        return Reading(info.weight_version or "", is_paused, info.model_path)

    async def meet(self) -> Start:
        info = await self.routes.get("/model_info", _ModelInfo)
        server = await self.routes.get("/server_info", _ServerInfo)
        self.check_load_format(info.load_format, _RELOADABLE)
        if server.speculative_draft_model_path not in (None, server.model_path):
            raise PulsenetError(
                f"The engine {self.name} has a separate draft model, into which SGLang would load "
                "each version too. Start it without --speculative-draft-model-path."
            )
        await self._check_storage()
        run = str(server.startup_time or "")
        seconds = (server.startup_time or {}).get("tokenizer_e2e")
        self._first_seen = {run: self._first_seen.get(run, time.time())}
        began = self._first_seen[run] - seconds if isinstance(seconds, float) else None
        return Start(server.model_path, run, began, {"model_type": info.model_type})

    async def prepare(self, new: Version, build: Build, previous: Version | None) -> None:
        await self._check_storage()  # It can be attached at any time.
        is_tied = any(
            k.endswith("tie_word_embeddings") and v == "true" for k, v in build.settings.items()
        )
        if is_tied and build.head == "own":
            raise PulsenetError(
                f"Version {new.record.version} has a head of its own, which {self.name} would pass "
                "over, since the config ties it. Publish it with tie_word_embeddings false."
            )

    async def pause(self) -> None:
        # The default aborts the running requests, and "in_place" keeps their stale cache.
        await self.routes.post(_PAUSE, {"mode": "retract"})

    async def reload(self, path: Path, label: str) -> None:
        # SGLang names its model after the path, so every version comes by the same one.
        files.replace_link(self._link, path.name)
        update = {"model_path": str(self.seen(self._link)), "weight_version": label}
        await self.routes.post(
            _UPDATE, update | {"flush_cache": True}, self.settings.engine_seconds
        )

    async def resume(self) -> None:
        # By default it also hands memory back to the driver, which only lengthens the pause.
        await self.routes.post(_CONTINUE, {"torch_empty_cache": False})

    async def _check_storage(self) -> None:
        """Refuse a cache that a flush leaves and other engines may fill. This tries the key too."""
        if (await self.routes.get(_STORAGE, _Storage)).hicache_storage_backend:
            raise PulsenetError(
                f"The engine {self.name} stores its cache with no weight version, so it would "
                "reuse what older weights computed. Start it without --hicache-storage-backend."
            )
