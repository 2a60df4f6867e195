"""The commands that stop a node and leave a channel."""

from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from pulsenet._client import waits
from pulsenet._client.connection import Client
from pulsenet._errors import NoNodeError, PulsenetError, WaitTimeoutError
from pulsenet._format import control
from pulsenet._os.control_socket import await_stop
from pulsenet._wording import listed
from pulsenet_cli.commands.node import chosen_folders
from pulsenet_cli.config.flags import with_settings
from pulsenet_cli.config.options import DataDir, Json, Linger
from pulsenet_cli.config.sources import Chosen
from pulsenet_cli.output import terminal

_PATIENCE_SECONDS = 60
_LINGER_SECONDS = 60


def stop(linger: Linger = None, data_dir: DataDir = None, as_json: Json = False) -> None:
    """Stop the node, once its peers can do without it. Returns once it has exited."""
    client = Client(data_dir, show_note=terminal.note)
    _stop(client, _LINGER_SECONDS if linger is None else linger)
    terminal.result(as_json, {"stopped": True}, [f"The node in {client.data_dir} has stopped."])


def _stop(client: Client, linger: float = _LINGER_SECONDS) -> None:
    with client.connect(0) as connection:
        try:
            waits.linger(client, connection, waits.Deadline(linger), expects_peer=False)
        except (NoNodeError, WaitTimeoutError):
            raise
        except PulsenetError:
            pass  # A node that is too old to linger is stopped all the same, for its upgrade.
    with client.connect(0) as connection:
        client.ask(connection, control.Stop(), control.Stopping, _PATIENCE_SECONDS)
        for _ in range(2):
            with suppress(TimeoutError):
                connection.recv(1)  # This returns when the node's exit closes the socket.
                return
            await_stop(client.data_dir)
        raise WaitTimeoutError(
            f"The node in {client.data_dir} has not exited. Check its disk. "
            "If you kill it, no version is lost."
        )


@with_settings("data-dir", "weights-dir")
def leave(
    chosen: Chosen,
    purge: Annotated[
        bool, Option("--purge", help="Also delete its weights, but for versions that are held.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Stop the node, and forget its channel. A trainer's signing key is kept, in a key file."""
    from pulsenet._store import home
    from pulsenet_daemon import departure

    data, weights = chosen_folders(chosen)
    identity = home.stored_identity(data) if data.is_dir() else None
    is_member = identity is not None or (data / "store" / "records").is_dir()
    if not is_member and not (purge and weights.is_dir()):
        raise NoNodeError(f"{data} holds no node. Name the node's folder with --data-dir.")
    with suppress(NoNodeError):
        client = Client(data, show_note=terminal.note)
        node = client.call(control.GetStatus(), control.Status, silence=_PATIENCE_SECONDS)
        weights = Path(node.weights_dir or weights)
        _stop(client)

    key_file, held = None, {}
    with ExitStack() as stack:
        if is_member:
            stack.enter_context(home.occupy(data, "data"))
        if is_purged := purge and weights.is_dir():
            stack.enter_context(home.occupy(weights, "weights"))
        elif identity and weights.is_dir() and not departure.has_weights_on_disk(weights):
            stack.enter_context(home.occupy(weights, "weights"))
            departure.keep_weights(data, weights, identity.ticket.credential.channel)
        if is_member:
            if identity is None:
                home.set_identity_aside(data)
            elif identity.channel_secret:
                key_file = departure.keep_key(data, identity)
            departure.forget(data)
        if is_purged:
            held = departure.purge(weights)
    if is_purged and weights == data / "weights":
        departure.remove_if_empty(weights)

    lines = [f"The node in {data} has left its channel."] * is_member
    if key_file:
        lines.append(
            f"The signing key is kept in {key_file}. `pulsenet serve --key-file` takes the "
            "channel up again with it. Delete it to end the channel for good."
        )
    if not is_purged and not departure.has_weights_on_disk(weights):
        lines.append(f"{weights} holds no weights. If the node had a --weights-dir, give that.")
    elif not held:
        lines.append(f"Its weights in {weights} {'are deleted' if purge else 'are kept'}.")
    fields = {
        "weights_dir": str(weights),
        "purged": is_purged and not held,
        "held": list(map(str, held)),
        "key_file": key_file and str(key_file),
    }
    terminal.result(as_json, fields, lines)
    if held:
        holds = (f"{copy.name}, by {listed(by) or 'a hidden process'}" for copy, by in held.items())
        raise PulsenetError(
            f"These versions are held, and stay: {'; '.join(holds)}. Once the holds have ended, "
            f"run `pulsenet leave --purge` again, with --weights-dir {weights}"
        )
