"""SGLang's routes for new weights."""

from pathlib import Path

import msgspec

from pulsenet_daemon.engines.client import EngineClient
from pulsenet_daemon.engines.compatibility import Config
from pulsenet_daemon.engines.http_engine import HttpEngine
from pulsenet_daemon.settings import Settings

_IF_ABSENT = "Give the URL of an SGLang server, and not of a router in front of it."


class _ModelInfo(msgspec.Struct):
    model_path: str
    weight_version: str | None
    model_type: str | None = None


class Sglang(HttpEngine):
    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(EngineClient("sglang", url, settings.engine_key, _IF_ABSENT), settings)

    async def label(self) -> str:
        return (await self.routes.get("/model_info", _ModelInfo)).weight_version or ""

    async def meet(self) -> Config:
        info = await self.routes.get("/model_info", _ModelInfo)
        return {"model_type": info.model_type, **await self.config_at(info.model_path)}

    async def pause(self) -> None:
        # The default aborts the running requests, and "in_place" keeps their stale cache.
        await self.routes.post("/pause_generation", {"mode": "retract"})

    async def reload(self, path: Path, label: str) -> None:
        update = {"model_path": str(path), "weight_version": label, "flush_cache": True}
        await self.routes.post("/update_weights_from_disk", update, self.settings.engine_seconds)

    async def resume(self) -> None:
        # By default it also hands memory back to the driver, which only lengthens the pause.
        await self.routes.post("/continue_generation", {"torch_empty_cache": False})
