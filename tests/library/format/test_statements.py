"""Merges and revocations, which reach a node through any member."""

import pytest

from library.format import golden
from library.format.samples import CHANNEL, OTHER_SECRET, SECRET, merge, mutations, revocation
from pulsenet._errors import BadDataError
from pulsenet._format import limits, messages, signing
from pulsenet._format.holdings import Span
from pulsenet._format.invitation import Revocation, verify_revocation
from pulsenet._format.merge import sign_merge, verify_merge
from pulsenet._format.signing import Domain

each_statement = pytest.mark.parametrize(
    ("verify", "signed", "domain"),
    [
        pytest.param(verify_merge, golden.MERGE, Domain.MERGE, id="merge"),
        pytest.param(verify_revocation, golden.REVOCATION, Domain.REVOCATION, id="revocation"),
    ],
)


def test_the_golden_merge_is_written_and_read():
    assert sign_merge(SECRET, merge()).encoded == golden.MERGE
    assert verify_merge(CHANNEL, golden.MERGE).merge == merge()
    assert merge().span == Span(1, 30, 70_000 + 5 * 32 + 12)


def test_the_golden_revocation_is_written_and_read():
    assert revocation() == golden.REVOCATION
    assert verify_revocation(CHANNEL, golden.REVOCATION) == Revocation("guest", 0)


def test_the_longest_revocation_is_within_the_limit():
    longest = revocation("\U0001f600" * limits.NAME_LENGTH, 2**62 - 1)
    assert len(longest) <= limits.STATEMENT_BYTES


@each_statement
def test_no_mutation_of_a_statement_is_believed(verify, signed, domain):
    for mutated in set(mutations(signed, 100)) - {signed}:
        with pytest.raises(BadDataError):
            verify(CHANNEL, mutated)


@each_statement
def test_a_signature_by_another_key_or_for_another_purpose_does_not_count(verify, signed, domain):
    for secret, purpose in (OTHER_SECRET, domain), *((SECRET, d) for d in Domain if d != domain):
        with pytest.raises(BadDataError, match="is not signed by key"):
            verify(CHANNEL, signing.sign(secret, purpose, signed[signing.SIGNATURE_BYTES :]))


@pytest.mark.parametrize(
    ("base", "fault"), [(30, "backwards"), (31, "backwards"), (0, "malformed")]
)
def test_a_merge_leads_from_a_version_to_a_later_one_even_when_signed(base, fault):
    with pytest.raises(BadDataError, match=fault):
        verify_merge(CHANNEL, signing.sign(SECRET, Domain.MERGE, messages.encode(merge(base))))
