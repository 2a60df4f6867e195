"""What an operator chooses about a node."""

from dataclasses import dataclass
from pathlib import Path

from pulsenet._format.wire import Role


@dataclass(frozen=True, kw_only=True)
class Settings:
    role: Role
    name: str
    data_dir: Path
    weights_dir: Path
    peers: tuple[str, ...] = ()
    advertised: tuple[tuple[str, int], ...] = ()  # Hosts and ports.
    mdns: bool = False
    max_upload: float | None = None  # Bytes a second.
    anchor_every: int | None = None
    base: Path | None = None
    seed: Path | None = None
