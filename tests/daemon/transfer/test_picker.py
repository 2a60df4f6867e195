import random

import pytest

from pulsenet_daemon.transfer.picker import Provider, askable, patience, rarest, unspread

FAST = {"rate": 1e8, "reply_bytes": 100_000, "reply_seconds": 0.001}
FROZEN = {"rate": 1e8, "reply_bytes": 100_000, "reply_seconds": 600}
TRAINER, SPARED, NEAR = {"is_trainer": True}, {"is_spared": True}, {"is_near": True}

# One has pieces 0 to 2, and the other 1 to 3. The last two are what each may be asked for.
PAIRS = {
    "equals share the work": (FAST, FAST, 0b0111, 0b1110),
    "nothing is asked for twice": (FAST | {"asked": 0b0010}, FAST, 0b0101, 0b1100),
    "a near one goes before a far one": (NEAR, {}, 0b0111, 0b1000),
    "a peer goes before the trainer": ({}, TRAINER, 0b0111, 0b1000),
    "a near trainer goes before a far peer": (NEAR | TRAINER, {}, 0b0111, 0b1000),
    "a spared one is asked for nothing": (FAST, FAST | SPARED, 0b0111, 0),
    "a frozen one loses even what it was asked": (FAST, FROZEN | {"asked": 0b0100}, 0b0111, 0b1000),
    "an untried one takes over from a frozen one": ({}, FROZEN | {"asked": 0b0100}, 0b0111, 0b1000),
    "a far one stands in for a frozen near one": (FAST, FROZEN | NEAR, 0b0111, 0b1000),
    "a spared one stands in for a frozen one alone": (FAST | SPARED, FROZEN, 0b0110, 0b1000),
}


@pytest.mark.parametrize("case", PAIRS)
def test_each_piece_is_asked_of_the_handiest_neighbour_that_keeps_up(case):
    first, second, *expected = PAIRS[case]
    both = [Provider(offer=0b0111, **first), Provider(offer=0b1110, **second)]
    assert [askable(each, both) for each in both] == expected


def test_no_piece_on_offer_is_left_unasked_among_neighbours_that_keep_up():
    draw = random.Random(0)
    for _ in range(300):
        providers, offered, asked = [], 0, 0
        for _ in range(draw.randint(1, 5)):
            traits = FAST | draw.choice([{}, NEAR]) | draw.choice([{}, TRAINER])
            providers.append(Provider(offer=draw.getrandbits(16), **traits))
            offered |= providers[-1].offer
        for provider in providers:
            provider.asked = askable(provider, providers)
            assert not provider.asked & (asked | ~provider.offer)
            asked |= provider.asked
        assert asked == offered


def test_the_trainer_chooses_among_pieces_that_no_neighbour_at_hand_has_or_is_sending():
    trainer = Provider(offer=0b11111, asked=0b00001, **TRAINER, **SPARED)
    at_hand, afar = Provider(offer=0b00010), Provider(offer=0b01100, asked=0b00100, **SPARED)
    assert unspread(trainer, [trainer, at_hand, afar]) == 0b11000


@pytest.mark.parametrize(
    ("pieces", "expected"), [(0b11111, {3, 4}), (0b00111, {2}), (0b00011, {0, 1})], ids=str
)
def test_any_of_the_rarest_pieces_is_taken_first(pieces, expected):
    random.seed(0)
    providers = [Provider(offer=offer) for offer in (0b01111, 0b10111, 0b00011)]
    assert {rarest(pieces, providers) for _ in range(50)} == expected


def test_a_larger_piece_is_given_longer_to_come_round():
    assert 0 < patience(0) < patience(4 << 20)
