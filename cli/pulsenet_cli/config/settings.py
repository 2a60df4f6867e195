"""Every setting of a node, defined once for its flag, its variable and its key in a file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pulsenet._errors import UsageError
from pulsenet._format.invitation import check_name
from pulsenet._views.cast.rules import parse_dtype
from pulsenet_cli.config import values
from pulsenet_cli.config.units import parse_duration, parse_rate, parse_size
from pulsenet_cli.config.values import parse_path, parse_place, parse_switch, parse_text


@dataclass(frozen=True)
class Setting:
    key: str
    metavar: str | None  # A switch has none.
    parse: Callable[[str, str], object]
    help: str
    default: str | None = None
    otherwise: str | None = None  # In words, where no text would give the default.
    repeats: bool = False
    is_argument: bool = False

    @property
    def variable(self) -> str:
        return "PULSENET_" + self.key.upper().replace("-", "_")


def _named(read: Callable[[str], object]) -> Callable[[str, str], object]:
    """Make a parser of what the node itself uses to read such text, or only to check it."""

    def parse(origin: str, text: str) -> object:
        try:
            return read(text) or text
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None

    return parse


def _check_peer(text: str) -> None:
    from pulsenet_daemon import p2p

    p2p.check_address(text)


def _advertised(origin: str, text: str) -> tuple[str, int]:
    from pulsenet_daemon import p2p

    place = parse_place(origin, text)
    _named(lambda _: p2p.place_of(*place))(origin, text)
    return place


def _engine_path(origin: str, text: str) -> Path:
    if not text.startswith("/"):
        raise values.refusal(
            origin, "the absolute path that the engine sees, such as /weights", text
        )
    return Path(text)


DATA_DIR = Setting(
    "data-dir", "DIR", parse_path, "The node's folder.", otherwise="~/.local/state/pulsenet"
)

_SHARED = (
    DATA_DIR,
    Setting(
        "weights-dir",
        "DIR",
        parse_path,
        "Where versions appear. It holds no secret, and may be on tmpfs.",
        otherwise="DATA_DIR/weights",
    ),
    Setting(
        "name",
        "NAME",
        _named(check_name),
        "What others call this node.",
        otherwise="the host's name",
    ),
    Setting(
        "listen",
        "HOST:PORT",
        parse_place,
        "Where other members connect. Port 0 picks a free one.",
        default=f"0.0.0.0:{values.DEFAULT_PORT}",
    ),
    Setting(
        "advertise",
        "HOST:PORT",
        _advertised,
        "Where others reach this node, such as a port mapping.",
        otherwise="the addresses that it listens on",
        repeats=True,
    ),
    Setting("peer", "MULTIADDR", _named(_check_peer), "Another member to dial.", repeats=True),
    Setting("mdns", None, parse_switch, "Also find members on the local network, by mDNS."),
    Setting(
        "max-upload",
        "RATE",
        parse_rate,
        "Send weights no faster than this, such as 200Mbit or 25MB/s.",
    ),
    Setting(
        "max-disk",
        "SIZE",
        parse_size,
        "The most that the data and weights folders take together, such as 60GB. "
        "It must be a little over twice the model.",
        otherwise="4.5 times the model",
    ),
    Setting(
        "http",
        "HOST:PORT",
        partial(parse_place, usual_port=9857),
        "Serve health checks, metrics and a read-only page, to anyone who can reach it.",
    ),
    Setting(
        "log-format",
        "text|json",
        values.one_of("text", "json"),
        "How the log on stderr is written.",
        default="text",
    ),
)

BUDGET = (
    Setting(
        "max-patch-bytes",
        "SIZE",
        partial(parse_size, least=1),
        "Send only the most important changes that fit a patch of this size, such as 50MB. "
        "The rest wait, so versions are not exact.",
    ),
    Setting(
        "top-k",
        "FRACTION",
        values.parse_top_k,
        "Send only the most important changes, to this share of the weights, such as 1%.",
    ),
    Setting(
        "threshold",
        "EPSILON",
        values.parse_threshold,
        "Send a weight only once it is further than this from the published one.",
    ),
    Setting(
        "keep-exact",
        "GLOB",
        parse_text,
        "Tensors that no budget holds back, such as '*norm*'.",
        repeats=True,
    ),
    Setting(
        "warm-up",
        "N",
        values.count_from(0),
        "How many versions after the first are exact, whatever the budget.",
        otherwise="0",
    ),
)

SERVE = (
    Setting(
        "role",
        "trainer",
        values.one_of("trainer"),
        "For a peer, use `pulsenet join`.",
        default="trainer",
    ),
    Setting("watch", "DIR", parse_path, "Publish each checkpoint that appears in this folder."),
    Setting(
        "base",
        "FOLDER",
        parse_path,
        "The starting model. It becomes version 1, and supplies the config and tokenizer "
        "that later checkpoints lack.",
    ),
    Setting(
        "dtype",
        "bf16|fp16|fp32",
        _named(parse_dtype),
        "Cast checkpoints to this as they are read, and correct the config.",
        otherwise="as saved",
    ),
    Setting(
        "anchor-every",
        "N",
        values.count_from(1),
        "Keep every Nth version whole.",
        otherwise="up to 50",
    ),
    Setting(
        "key-file",
        "FILE",
        parse_path,
        "Keep the channel's keys here too, so that another host can take over. "
        "It is made if it does not exist.",
    ),
    Setting(
        "recover",
        None,
        parse_switch,
        "Recover when that is needed, for a job that may be rescheduled.",
    ),
    Setting(
        "refuse-nonfinite", None, parse_switch, "Publish no weights that became NaN or infinite."
    ),
    *BUDGET,
    *_SHARED,
)

JOIN = (
    Setting(
        "ticket",
        "TICKET",
        parse_text,
        "From `pulsenet invite`. It is remembered.",
        is_argument=True,
    ),
    Setting("ticket-file", "FILE", parse_path, "Read the ticket from a file."),
    Setting(
        "role",
        "inference|relay",
        values.one_of("inference", "relay"),
        "A relay only stores and forwards, and no wait counts it.",
        default="inference",
    ),
    Setting("seed", "FOLDER", parse_path, "A local copy of the starting model. It is only read."),
    Setting(
        "engine",
        "KIND=URL",
        values.parse_engine,
        "An engine to keep on the newest version: vllm=URL or sglang=URL.",
        repeats=True,
    ),
    Setting(
        "engine-path",
        "DIR",
        _engine_path,
        "The weights folder as the engine's container sees it.",
        otherwise="the same path",
    ),
    Setting(
        "engine-timeout",
        "DURATION",
        parse_duration,
        "Give up on an engine's switch, and try again, after this.",
        default="10m",
    ),
    Setting(
        "engine-key-file",
        "FILE",
        parse_path,
        "A key for engines that ask for one, sent as a bearer token.",
    ),
    Setting(
        "exec",
        "CMD",
        parse_text,
        "A shell command that loads the folder in PULSENET_PATH into an engine. "
        "A version counts as served once it exits with 0.",
    ),
    Setting(
        "exec-timeout",
        "DURATION",
        parse_duration,
        "Stop that command, and try again, after this.",
        default="10m",
    ),
    Setting(
        "max-lag",
        "N",
        values.count_from(0),
        "How many versions behind the head this node may be, and still be ready.",
        default="0",
    ),
    *_SHARED,
)

KEYS = {setting.key: setting for setting in (*SERVE, *JOIN)}

PUBLISH = KEYS["dtype"], *BUDGET, DATA_DIR
FOLDERS = DATA_DIR, KEYS["weights-dir"]
DOCTOR = (
    Setting(
        "role",
        "trainer|inference|relay",
        values.one_of("trainer", "inference", "relay"),
        "What the node is to be.",
        otherwise="what its folder or ticket shows",
    ),
    *(KEYS[key] for key in ("ticket", "ticket-file", "key-file", "engine", "engine-key-file")),
    *FOLDERS,
    *(KEYS[key] for key in ("listen", "http", "peer", "max-disk")),
)
