"""Fixed keys, small values of each format, and ways to damage their bytes."""

import random
import struct

import msgspec
from blake3 import blake3

from pulsenet._format import messages, signing
from pulsenet._format.blob import Blob
from pulsenet._format.invitation import Credential, Invitation, Revocation, sign_revocation
from pulsenet._format.layout import File, layout_of
from pulsenet._format.manifest import Manifest
from pulsenet._format.merge import Merge
from pulsenet._format.record import Record, sign_record
from pulsenet._format.ticket import Ticket

SECRET, OTHER_SECRET, MEMBER_SECRET = (bytes([byte]) * 32 for byte in (1, 2, 3))
CHANNEL = signing.public_key(SECRET)

HEADER = b'{"w":{"dtype":"BF16","shape":[2,2],"data_offsets":[0,8]}}'
WEIGHTS = File("model.safetensors", 8 + len(HEADER) + 8, HEADER)
CONFIG = File("config.json", 2, b"")


def hash_of(data):
    return blake3(data).digest()


def manifest_of(files, contents):
    return Manifest(layout_of(files), b"".join(map(hash_of, contents)))


def raw_layout(*files):
    """Encoded as given, with no check and in no order."""
    return b"".join(
        struct.pack("<HQI", len(name), size, len(header)) + name + header
        for name, size, header in files
    )


def record(version=1, **fields):
    usual = Record(
        channel=CHANNEL,
        version=version,
        parent=None,
        time=1_700_000_000,
        step=None,
        labels={},
        state=b"s" * 32,
        manifest=Blob(b"m" * 32, 200, 16384),
        patch=None,
        anchor=False,
        dense_bytes=1000,
        patch_bytes=10,
        total=500,
        changed=5,
    )
    return msgspec.structs.replace(usual, **fields)


def signed_run(count, after=None, **fields):
    """Signed records, each the child of the one before."""
    run = []
    for _ in range(count):
        version, parent = (after.version + 1, after.id) if after else (1, None)
        after = sign_record(SECRET, record(version, parent=parent, **fields))
        run.append(after)
    return run


def merge(base=1, version=30, patch=None):
    patch = patch or Blob(b"r" * 32, 70_000, 16384)
    return Merge(base=base, base_state=b"b" * 32, version=version, state=b"s" * 32, patch=patch)


def revocation(name="guest", generation=0, secret=SECRET):
    return sign_revocation(secret, Revocation(name, generation))


def membership(channel_secret=SECRET, expires=None):
    body = messages.encode(Invitation(signing.public_key(MEMBER_SECRET), "guest", expires))
    signed = signing.sign(channel_secret, signing.Domain.INVITATION, body)
    return Credential(signing.public_key(channel_secret), signed, MEMBER_SECRET)


TICKET = Ticket(membership(), ("/ip4/192.0.2.1/tcp/4001/p2p/trainer",))


def flips(data):
    return (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))


def mutations(data, count=1500):
    """Every truncation, a flip in every byte, and seeded splices."""
    yield from (data[:length] for length in range(len(data)))
    yield from flips(data)
    draw = random.Random(0)
    for _ in range(count):
        mutated = bytearray(data)
        for _ in range(draw.randint(1, 3)):
            at, size = draw.randrange(len(mutated)), draw.choice([1, 1, 1, 2, 4, 8])
            inserted = draw.choice([draw.randbytes(size), b"\xff" * size, bytes(size)])
            mutated[at : at + draw.choice([size, size, 0, 2 * size])] = inserted
        yield bytes(mutated)
