"""Publishing from real gloo ranks. The scenes are in rank.py, and share one start of them."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

COUNT = int(os.environ.get("TEST_RANKS", 2))  # With 4, there are meshes of two dimensions too.
SCENES = [
    "fsdp2_models_arrive_as_whole_ones_do",
    "lora_is_merged_from_shards",
    "training_goes_on_while_a_step_is_sent",
    "any_placement_arrives",
    "no_rank_holds_the_whole_model",
    "a_generators_shards_do_not_pile_up_on_the_device",
    "under_ddp_only_the_first_rank_copies",
    "an_error_reaches_every_rank",
    "an_error_is_told_while_the_others_wait_in_a_collective",
    "the_nodes_refusal_reaches_a_rank_that_never_looks",
    "the_guides_example_runs",
]
DEATH = "a_rank_that_dies_leaves_an_error_and_no_version"


@pytest.fixture(scope="module")
def outcomes(node, tmp_path_factory):
    folder, here = tmp_path_factory.mktemp("ranks"), Path(__file__).parent
    env = os.environ | {
        "PULSENET_DATA_DIR": str(node),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(here.parents[1]), *sys.path]),
    }
    with ExitStack() as stack:
        ranks = []
        for rank in range(COUNT):
            arguments = here / "rank.py", str(rank), str(COUNT), folder, *SCENES, DEATH
            ranks.append(
                stack.enter_context(subprocess.Popen([sys.executable, *arguments], env=env))
            )
            stack.callback(ranks[-1].kill)
        assert [rank.wait(300) for rank in ranks] == [0] * COUNT
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(COUNT)]


@pytest.mark.parametrize("scene", SCENES)
def test_on_every_rank(outcomes, scene):
    for each in outcomes:
        outcome = each.get(scene, "An earlier scene failed.")
        assert outcome == "passed", outcome


def test_a_rank_that_dies_leaves_an_error_and_no_version(outcomes):
    assert outcomes[0][DEATH] == "passed", outcomes[0][DEATH]
