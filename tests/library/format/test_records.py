from contextlib import suppress

import msgpack
import numpy as np
import pytest

from library.format import golden
from library.format.samples import CHANNEL, OTHER_SECRET, SECRET, mutations, record, signed_run
from pulsenet._errors import BadDataError, NewerFormatError, UsageError
from pulsenet._format.blob import Blob
from pulsenet._format.record import (
    check_labels,
    check_step,
    check_version,
    sign_record,
    verify_record,
)
from pulsenet._format.signing import Domain, public_key, sign

BODY = golden.RECORD[64:]
RECORD = record(
    2, parent=b"p" * 32, step=7, labels={"run": "a"}, patch=Blob(b"r" * 32, 70000, 16384)
)


def golden_with(**changes):
    return sign(SECRET, Domain.RECORD, msgpack.packb(msgpack.unpackb(BODY) | changes))


def blob(size, chunk_size):
    return {"root": bytes(32), "size": size, "chunk_size": chunk_size}


def test_the_golden_record_is_written_and_read():
    assert sign_record(SECRET, RECORD).encoded == golden.RECORD
    signed = verify_record(CHANNEL, golden.RECORD)
    assert (signed.record, signed.id) == (RECORD, golden.RECORD_ID)


def test_no_mutation_of_a_record_passes_its_signature():
    for data in set(mutations(golden.RECORD, 200)) - {golden.RECORD}:
        with pytest.raises(BadDataError, match="not signed"):
            verify_record(CHANNEL, data)


def test_a_signed_but_mutated_body_is_refused_or_is_of_this_channel():
    for body in mutations(BODY, 500):
        with suppress(BadDataError):
            signed = verify_record(CHANNEL, sign(SECRET, Domain.RECORD, body))
            assert signed.record.channel == CHANNEL


@pytest.mark.parametrize(
    ("encoded", "fault"),
    [
        (sign(OTHER_SECRET, Domain.RECORD, BODY), "not signed by key 8a88e3dd"),
        (sign(SECRET, Domain.INVITATION, BODY), "not signed"),
        (golden_with(channel=public_key(OTHER_SECRET)), "another channel"),
        (golden_with(labels={"a": "b" * 8000}), "over the limit"),
        (golden_with(version=0), "malformed"),
        (golden_with(manifest=blob((192 << 20) + 1, 4 << 20)), "manifest is over the limit"),
        (golden_with(patch=blob((2 << 40) + 1, 4 << 20)), "too many chunks"),
        (golden_with(patch=blob(1, 0)), "malformed"),
        (golden_with(patch=blob(1, (4 << 20) + 1)), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_or_oversized_record_is_refused(encoded, fault):
    with pytest.raises(BadDataError, match=fault):
        verify_record(CHANNEL, encoded)


def test_nothing_is_signed_that_a_peer_would_refuse():
    with pytest.raises(BadDataError):
        sign_record(SECRET, record(step=-1))


def test_a_record_with_an_unknown_key_is_passed_on_unchanged():
    encoded = golden_with(hint=1)
    signed = verify_record(CHANNEL, encoded)
    assert (signed.record, signed.encoded) == (RECORD, encoded)
    assert signed.id != golden.RECORD_ID
    with pytest.raises(NewerFormatError):
        verify_record(CHANNEL, golden_with(hint=1, requires=["hint"]))


def test_a_record_follows_only_its_parent_and_by_one_version():
    first, second = signed_run(2)
    assert second.follows(first)
    assert not second.follows(signed_run(1, step=1)[0])
    assert not sign_record(SECRET, record(3, parent=first.id)).follows(first)


@pytest.mark.parametrize(
    "labels", [{"a": "é" * 2044}, {f"{n:03}": "" for n in range(455)}], ids=len
)
def test_the_most_labels_that_are_allowed_fit_in_a_record(labels):
    assert sign_record(SECRET, record(labels=check_labels(labels))).record.labels == labels
    with pytest.raises(UsageError, match="over the limit"):
        check_labels(labels | {"x": ""})


@pytest.mark.parametrize("labels", [{"": "a"}, {"a": 1}, {1: "a"}, {"a": "\udce9"}], ids=ascii)
def test_a_label_is_text_with_a_key(labels):
    with pytest.raises(UsageError):
        check_labels(labels)


def test_a_step_may_be_absent_zero_or_a_numpy_integer():
    assert [check_step(None), check_step(0), type(check_step(np.int64(3)))] == [None, 0, int]


@pytest.mark.parametrize(
    ("check", "value"),
    [
        (check_step, -1),
        (check_step, 2**62),
        (check_step, 1.0),
        (check_step, "1"),
        (check_version, 0),
    ],
)
def test_a_step_or_version_that_is_no_count_is_refused(check, value):
    with pytest.raises(UsageError, match="whole number"):
        check(value)
