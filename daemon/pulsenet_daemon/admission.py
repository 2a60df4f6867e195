"""Both ends prove membership before anything else. The dialler goes first.

So a stranger who connects learns nothing but that it was refused.
"""

import time

from pulsenet._errors import BadDataError, NewerFormatError
from pulsenet._format import messages
from pulsenet._format.invitation import Membership
from pulsenet._format.wire import GREETING_BYTES, REASON_LENGTH, Hello, Refusal
from pulsenet_daemon.transport import LinkError, Stream


async def admit(
    stream: Stream, membership: Membership, own: Hello, own_id: str, peer_id: str, dialled: bool
) -> Hello:
    if dialled:
        await stream.send(messages.encode(own))
    try:
        greeting: Hello | Refusal = messages.decode_any(
            await stream.receive(GREETING_BYTES), Hello | Refusal, "The greeting"
        )
        if isinstance(greeting, Refusal):
            raise LinkError(f"it refused this node: {greeting.reason}")
        membership.admit(greeting.invitation, greeting.proof, peer_id, own_id, time.time())
    except NewerFormatError as error:
        await refuse(stream, "It runs an older pulsenet, and must be upgraded.")
        raise LinkError(str(error)) from error
    except BadDataError as error:
        await refuse(stream, "The ticket has expired, or is for another channel. Get a new one.")
        raise LinkError(f"it is no member of this channel: {error}") from error
    if not dialled:
        await stream.send(messages.encode(own))
    return greeting


async def refuse(stream: Stream, reason: str) -> None:
    await stream.send(messages.encode(Refusal(reason[:REASON_LENGTH])))
