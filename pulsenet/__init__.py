"""Keep inference hosts on a trainer's newest weights, bit for bit.

The names here, and the plug-in `pulsenet.vllm.Worker`, are the whole public API. The rest is
private.
"""

from typing import TYPE_CHECKING

from pulsenet._client.handle import VersionInfo
from pulsenet._client.publication import Published
from pulsenet._client.publisher import Publisher
from pulsenet._client.subscriber import Subscriber
from pulsenet._errors import NoNodeError, PulsenetError, UsageError, WaitTimeoutError

# `PublishCallback` is public too. It is left out so that `import *` needs no transformers.
__all__ = [
    "NoNodeError",
    "Published",
    "Publisher",
    "PulsenetError",
    "Subscriber",
    "UsageError",
    "VersionInfo",
    "WaitTimeoutError",
]

if TYPE_CHECKING:
    from pulsenet._client.callback import PublishCallback as PublishCallback
else:

    def __getattr__(name):
        if name != "PublishCallback":
            raise AttributeError(f"module 'pulsenet' has no attribute {name!r}")
        from pulsenet._client.callback import PublishCallback

        return PublishCallback
