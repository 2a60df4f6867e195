"""Keep inference hosts on a trainer's newest weights, bit for bit.

The names here are the whole public API. Every module of this package is private.
"""

from pulsenet._client.api import Publisher, Subscriber, VersionInfo
from pulsenet._client.publishing import Published
from pulsenet._errors import NoNodeError, PulsenetError, UsageError, WaitTimeoutError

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
