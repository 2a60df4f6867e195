import pytest

from transport.nodes import Fleet, Libp2pNetwork


@pytest.fixture
async def fleet(nursery):
    return Fleet(Libp2pNetwork(), nursery)
