import pytest
import trio

from daemon.p2p.nodes import GIVE_UP_SECONDS, Fleet, Libp2pNetwork


@pytest.fixture
def network():
    return Libp2pNetwork()


@pytest.fixture
async def fleet(network, nursery):
    async def fail_if_hung():
        await trio.sleep(2 * GIVE_UP_SECONDS)
        raise TimeoutError("the test hung")

    nursery.start_soon(fail_if_hung)
    return Fleet(network, nursery)
