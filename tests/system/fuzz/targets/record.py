"""Signed statements: records, merges, invitations, revocations and heartbeats."""

import msgpack

from library.format import golden
from library.format.samples import CHANNEL, SECRET
from pulsenet._format import limits, signing
from pulsenet._format.heartbeat import Heartbeat, sign_heartbeat, verify_heartbeat
from pulsenet._format.invitation import Invitation, Revocation, verify_invitation, verify_revocation
from pulsenet._format.merge import verify_merge
from pulsenet._format.record import Record, verify_record
from pulsenet._format.signing import SIGNATURE_BYTES, Domain
from system.fuzz.examples import encoded_examples
from system.fuzz.invariants import check_message

GENUINE = {
    golden.RECORD: verify_record,
    golden.MERGE: verify_merge,
    golden.INVITATION: verify_invitation,
    golden.REVOCATION: verify_revocation,
    sign_heartbeat(SECRET, Heartbeat(1)): verify_heartbeat,
}


def raw(kind, data):
    verify = list(GENUINE.values())[kind % len(GENUINE)]
    verify(CHANNEL, data)
    assert GENUINE.get(data) is verify, "A forgery passed."


def record(body):
    signed = verify_record(CHANNEL, signing.sign(SECRET, Domain.RECORD, body))
    check_message(signed.record)
    assert signed.record.channel == CHANNEL
    assert len(signed.encoded) <= limits.RECORD_BYTES
    assert signed.record.manifest.size <= limits.MANIFEST_BYTES
    assert signed.record.since <= signed.version


def merge(body):
    stated = verify_merge(CHANNEL, signing.sign(SECRET, Domain.MERGE, body)).merge
    check_message(stated)
    assert stated.span.base < stated.span.version
    assert stated.patch.list_size <= limits.CHUNK_LIST_BYTES


def invitation(body):
    check_message(verify_invitation(CHANNEL, signing.sign(SECRET, Domain.INVITATION, body)))


def revocation(body):
    check_message(verify_revocation(CHANNEL, signing.sign(SECRET, Domain.REVOCATION, body)))


def heartbeat(body):
    check_message(verify_heartbeat(CHANNEL, signing.sign(SECRET, Domain.HEARTBEAT, body)))


SEEDS = [
    *((raw, kind, data) for kind, data in enumerate(GENUINE)),
    (record, golden.RECORD[SIGNATURE_BYTES:]),
    (record, msgpack.packb(msgpack.unpackb(*encoded_examples(Record)) | {"channel": CHANNEL})),
    (merge, golden.MERGE[SIGNATURE_BYTES:]),
    (invitation, *encoded_examples(Invitation)),
    (revocation, *encoded_examples(Revocation)),
    (heartbeat, *encoded_examples(Heartbeat)),
]
