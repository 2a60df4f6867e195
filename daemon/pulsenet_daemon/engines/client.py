"""Call an engine's HTTP routes. Every failure becomes a message that names the engine."""

from typing import Any, TypeVar

import httpx
import msgspec
import trio

from pulsenet._errors import PulsenetError

T = TypeVar("T")

QUICK_SECONDS = 30  # For a question. An engine answers between two batches.
_QUOTED_LENGTH = 200


class RejectedError(PulsenetError):
    """The engine answered, with an error."""


class EngineClient:
    def __init__(self, kind: str, url: str, key: str | None, if_absent: str) -> None:
        """Make a client. `if_absent` is the remedy for a route that the server does not have."""
        self.name, self._if_absent = f"{kind}={url}", if_absent
        self._client = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            trust_env=False,  # An engine is near, whatever the proxy for the internet is.
            verify=url.startswith("https"),  # Loading the certificates is slow.
        )

    async def close(self) -> None:
        with trio.CancelScope(shield=True):
            await self._client.aclose()

    async def get(self, path: str, reply: type[T], seconds: float = QUICK_SECONDS) -> T:
        return self._decode(path, await self._call("GET", path, None, seconds), reply)

    async def post(self, path: str, body: Any = None, seconds: float = QUICK_SECONDS) -> bytes:
        return await self._call("POST", path, body, seconds)

    async def ask(self, path: str, body: Any, reply: type[T], seconds: float) -> T:
        return self._decode(path, await self.post(path, body, seconds), reply)

    async def _call(self, method: str, path: str, body: Any, seconds: float) -> bytes:
        try:
            with trio.fail_after(seconds):
                response = await self._client.request(method, path, json=body)
        except trio.TooSlowError:
            raise PulsenetError(
                f"The engine {self.name} did not answer {_route(path)} in {seconds:g} s. "
                "Restart it if it hangs. A slow load needs a longer --engine-timeout."
            ) from None
        except (httpx.HTTPError, OSError) as error:
            raise PulsenetError(
                f"The engine {self.name} cannot be reached. Start it, or correct --engine."
            ) from error
        if response.is_success:
            return response.content
        status = response.status_code
        said = f"The engine {self.name} answered {_route(path)} with {status}"
        if status in (401, 403):
            raise PulsenetError(f"{said}. Give its key with --engine-key-file.")
        if status in (404, 405):
            raise PulsenetError(f"{said}. {self._if_absent}")
        raise RejectedError(f"{said}: {' '.join(response.text.split()):.{_QUOTED_LENGTH}}")

    def _decode(self, path: str, content: bytes, reply: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=reply)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise PulsenetError(
                f"The engine {self.name} gave an unknown answer to {_route(path)}. "
                f"{self._if_absent}"
            ) from None


def _route(path: str) -> str:
    return path.partition("?")[0]
