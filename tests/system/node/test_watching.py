"""`serve --watch`, against stand-ins for trainers. Files get their times from the mock clock."""

import json
import logging
import os
import shutil
import threading
import time
from unittest.mock import MagicMock

import numpy as np
import pytest
import trio

from checkpoints import files_of, write_safetensors
from pulsenet._checkpoint.source import open_all
from pulsenet._format import control
from pulsenet_daemon.trainer.watch import survey
from pulsenet_daemon.trainer.watch.watcher import Watcher
from system.node.cluster import ask

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
INDEX = "model.safetensors.index.json"
UNMARKED = ["config.json", *SHARDS]
STATE = "trainer_state.json"


class Saver:
    """Writes a step's files in a given order, a millisecond apart."""

    def __init__(self, folder):
        self.folder, self._start = folder, time.time()

    async def save(self, name, step, files=(*UNMARKED, STATE)):
        (folder := self.folder / name).mkdir(parents=True, exist_ok=True)
        for file in files:
            if file.endswith(".safetensors"):
                weights = np.full(64, step, np.float32).tobytes()
                write_safetensors(folder / file, {file: ("F32", [64], weights)})
            else:
                shards = {"weight_map": dict(zip(SHARDS, SHARDS, strict=True))}
                content = {INDEX: shards, STATE: {"global_step": step}}.get(file, {})
                (folder / file).write_text(json.dumps(content))
            await trio.sleep(0.001)
            self.stamp(folder / file)
        return folder

    def stamp(self, path):
        os.utime(path, (self._start + trio.current_time(),) * 2)


@pytest.fixture
def saver(tmp_path, monkeypatch):
    monkeypatch.setattr("pulsenet_daemon.trainer.watch.watcher._LOOKING_SHARE", float("inf"))
    return Saver(tmp_path / "out")


@pytest.fixture
async def trainer(cluster, saver):
    return await cluster.trainer(watch=saver.folder)


async def steps(node, after=1):
    await trio.sleep(after)
    return [record.step for record in node.replica.store.chain.everything()][::-1]


def shard_steps(node):
    files = files_of(node.status().path)
    return [np.frombuffer(files[name][-4:], np.float32)[0] for name in SHARDS]


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


async def test_numbered_folders_reach_a_peer(cluster, saver, trainer, autojump_clock):
    peer = await cluster.peer()
    assert await steps(trainer) == []
    for step, name in enumerate(["checkpoint-1", "step_2", "global_step_3/actor/huggingface"], 1):
        await saver.save("tmp-checkpoint-9", 9)
        folder = await saver.save(name, step, ["optimizer.pt", *UNMARKED, STATE])
        assert (await steps(trainer))[step - 1 :] == [step]
        cluster.published[step] = {name: (folder / name).read_bytes() for name in UNMARKED}
        await cluster.expect(peer)


async def test_a_marker_is_awaited_once_the_trainer_has_shown_one(
    saver, trainer, autojump_clock, caplog
):
    await saver.save("checkpoint-1", 1)
    await saver.save("checkpoint-2", 2, UNMARKED)
    assert await steps(trainer, after=70) == [1]
    [warning] = warnings(caplog)
    assert "checkpoint-2 is not published. It lacks the trainer_state.json" in warning
    await saver.save("checkpoint-2", 2, [STATE])
    assert await steps(trainer) == [1, 2]


@pytest.mark.parametrize("cut", [SHARDS[1], "config.json"])
async def test_without_markers_a_file_that_is_missing_or_cut_short_is_awaited(
    saver, trainer, autojump_clock, cut
):
    await saver.save("step_1", 1, UNMARKED)
    folder = await saver.save("step_2", 2, [name for name in UNMARKED if name != cut])
    assert await steps(trainer, after=8) == [1]
    await saver.save("step_2", 2, [cut])
    os.truncate(folder / cut, (folder / cut).stat().st_size - 1)
    saver.stamp(folder / cut)
    assert await steps(trainer, after=15) == [1]
    await saver.save("step_2", 2, [cut])
    assert await steps(trainer) == [1]
    assert await steps(trainer, after=3) == [1, 2]


async def test_a_file_at_its_full_size_is_left_while_it_is_open(saver, trainer, autojump_clock):
    folder = await saver.save("step_1", 1, UNMARKED)
    if not survey.open_files.sees_all_readers(folder):
        pytest.skip("this file system does not show who has a file open")
    with (folder / SHARDS[0]).open("r+b"):
        assert await steps(trainer, after=5) == []
    assert await steps(trainer, after=5) == [1]


@pytest.mark.parametrize("last", [[], [INDEX], [STATE]], ids=["bare", "index", "marker"])
@pytest.mark.parametrize("is_behind", [False, True], ids=["following", "behind"])
async def test_a_folder_that_is_written_over_never_gives_shards_of_two_steps(
    cluster, saver, trainer, autojump_clock, last, is_behind
):
    await saver.save("", 1, UNMARKED + last)
    assert len(await steps(trainer, after=3)) == 1
    if is_behind:
        await cluster.stop(trainer)
        await saver.save("", 2, UNMARKED + last)
        await trio.sleep(3)
    await saver.save("", 3, UNMARKED[:2])
    if is_behind:
        trainer = await cluster.trainer(watch=saver.folder)
    assert len(await steps(trainer, after=15)) == 1
    await saver.save("", 3, UNMARKED[2:] + last)
    assert await steps(trainer, after=3) == ([1, 3] if STATE in last else [None, None])
    assert shard_steps(trainer) == [3, 3]


async def test_a_folder_that_is_copied_over_in_any_order_is_taken(saver, trainer, autojump_clock):
    await saver.save("", 1, [SHARDS[1], INDEX, SHARDS[0], "config.json"])
    assert await steps(trainer, after=5) == []
    assert await steps(trainer, after=7) == [None]


async def test_a_copy_that_brings_its_marker_first_never_gives_shards_of_two_steps(
    saver, trainer, autojump_clock
):
    """As `rsync -a` does, which keeps each shard out of sight until it is whole."""
    await saver.save("", 1, [*UNMARKED, "STABLE"])
    assert len(await steps(trainer)) == 1
    source = await saver.save("../elsewhere", 2, [*UNMARKED, "STABLE"])
    for name, versions in ("STABLE", 1), (SHARDS[0], 1), (SHARDS[1], 2):
        time.sleep(0.02)  # No copy can set the time of a file's last change, and nor can a test.
        shutil.copy2(source / name, saver.folder)
        assert len(await steps(trainer, after=15)) == versions
    assert shard_steps(trainer) == [2, 2]


async def test_a_marker_vouches_for_a_shard_that_is_not_saved_again(saver, trainer, autojump_clock):
    await saver.save("", 1)
    assert await steps(trainer) == [1]
    await saver.save("", 2, [SHARDS[0], STATE])
    assert await steps(trainer, after=8) == [1]
    assert await steps(trainer, after=4) == [1, 2]


async def test_a_file_system_that_hangs_does_not_hold_a_stop_up(tmp_path, monkeypatch):
    def hang(folder):
        trio.from_thread.run_sync(scope.cancel)
        ended.append(stopped.wait(5))
        return []

    node, stopped, ended = MagicMock(), threading.Event(), []
    node.replica.store.chain.head_version = 0
    monkeypatch.setattr(survey.Survey, "looks", hang)
    with trio.CancelScope() as scope:
        await Watcher(survey.Survey(tmp_path), node.replica, None, None, None).run()
    assert not ended
    stopped.set()


async def test_it_skips_to_the_newest_and_a_restart_repeats_nothing(cluster, saver, autojump_clock):
    for step in 8, 9, 10:
        await saver.save(f"checkpoint-{step}", step)
    trainer = await cluster.trainer(watch=saver.folder)
    assert await steps(trainer) == [10]
    async with trainer.trainer.publishing:
        for step in 11, 12:
            await saver.save(f"checkpoint-{step}", step)
            await trio.sleep(1)
    assert await steps(trainer) == [10, 12]
    await ask(trainer, control.Rollback(1))
    await cluster.stop(trainer)
    trainer = await cluster.trainer(watch=saver.folder)
    assert await steps(trainer, after=12) == [10, 12, 10]


async def test_what_was_published_by_hand_is_not_repeated(cluster, saver, autojump_clock):
    trainer, folder = await cluster.trainer(), await saver.save("checkpoint-5", 5)
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    await cluster.publish(trainer, folder=folder, step=5)
    await cluster.stop(trainer)
    assert await steps(await cluster.trainer(watch=saver.folder), after=4) == [5]


async def test_a_resumed_run_is_followed(cluster, saver, trainer, autojump_clock):
    for step in 1, 2, 3:
        await saver.save(f"checkpoint-{step}", step)
    await trio.sleep(1)
    await saver.save("checkpoint-2", 20, UNMARKED[:2])
    assert await steps(trainer, after=12) == [3]
    await saver.save("checkpoint-2", 20, [SHARDS[1], STATE])
    assert await steps(trainer) == [3, 2]
    assert shard_steps(trainer) == [20, 20]
    await cluster.stop(trainer)
    assert await steps(await cluster.trainer(watch=saver.folder), after=4) == [3, 2]


async def test_a_clock_that_is_set_back_stops_nothing(saver, trainer, autojump_clock):
    await saver.save("checkpoint-1", 1)
    saver._start -= 3600
    for step in 2, 3:
        await trio.sleep(1)
        await saver.save(f"checkpoint-{step}", step)
    assert await steps(trainer, after=4) == [1, 2, 3]


@pytest.mark.parametrize(("moment", "taken"), [("select", []), ("SourceView", [1])])
async def test_a_checkpoint_may_be_rotated_away_at_any_moment(
    saver, trainer, autojump_clock, monkeypatch, caplog, moment, taken
):
    folder, real = await saver.save("checkpoint-1", 1), getattr(survey, moment)

    def rotate(*arguments):
        shutil.rmtree(folder, ignore_errors=True)
        return real(*arguments)

    monkeypatch.setattr(survey, moment, rotate)
    await trio.sleep(12)
    await saver.save("checkpoint-2", 2)
    assert await steps(trainer) == [*taken, 2]
    assert not warnings(caplog)


async def test_a_shard_that_changes_after_the_look_is_not_taken(
    saver, trainer, autojump_clock, monkeypatch
):
    folder, real = await saver.save("", 1), survey.select

    def write_on(*arguments):
        saver.stamp(folder / SHARDS[0])
        return real(*arguments)

    monkeypatch.setattr(survey, "select", write_on)
    assert await steps(trainer, after=3) == []


@pytest.mark.parametrize("fault", ["is truncated", "run the node as the trainer's user"])
async def test_an_unreadable_checkpoint_is_reported_once_and_passed_over(
    saver, trainer, autojump_clock, monkeypatch, caplog, fault
):
    def refuse(paths):  # Modes mean nothing to root.
        raise PermissionError(13, "Permission denied", paths[SHARDS[0]])

    folder = await saver.save("checkpoint-1", 1)
    with monkeypatch.context() as patch:
        if fault == "is truncated":
            os.truncate(folder / SHARDS[0], 200)
            saver.stamp(folder / SHARDS[0])
            await saver.save("checkpoint-1", 1, [STATE])
        else:
            patch.setattr(survey, "open_all", refuse)
        assert await steps(trainer, after=40) == []
    [warning] = warnings(caplog)
    assert "checkpoint-1 is not published" in warning and fault in warning
    assert (trainer.status().state, trainer.status().reason) == ("stuck", warning)
    await saver.save("checkpoint-2", 2)
    assert await steps(trainer) == [2]
    assert trainer.status().state == "current"


async def test_prime_rl_gets_its_config_from_the_base(cluster, saver, autojump_clock):
    base = await saver.save("../base", 0, SHARDS)
    (base / "config.json").write_text('{"torch_dtype": "float32"}')
    trainer = await cluster.trainer(watch=saver.folder, base=base, dtype="bf16")
    for step in 1, 2, 3:
        folder = await saver.save(f"step_{step}", step, ["tmp-rank0.safetensors"])
        assert len(await steps(trainer, after=12)) == step
        (folder / "tmp-rank0.safetensors").unlink()
        await saver.save(f"step_{step}", step, [*SHARDS[::-1], INDEX, "STABLE"])
        shutil.rmtree(saver.folder / f"step_{step - 2}", ignore_errors=True)
        await trio.sleep(1)
    assert await steps(trainer) == [None, 1, 2, 3]
    files = files_of(trainer.status().path)
    assert files.keys() == {*UNMARKED, INDEX}
    assert json.loads(files["config.json"]) == {"torch_dtype": "bfloat16"}
    assert files[SHARDS[0]].endswith(b"\x40\x40" * 64)
    assert trainer.replica.store.anchor(1).layout.tensors[0].dtype == "BF16"


async def test_only_a_dense_fp32_patch_draws_the_hint(cluster, saver, autojump_clock):
    trainer = await cluster.trainer()

    async def is_hinted(step, dtype=None):
        folder = await saver.save("", step, SHARDS)
        with open_all({name: folder / name for name in SHARDS}) as files:
            done = await ask(trainer, control.Publish(SHARDS, step, {}, dtype), files)
        return any("--dtype bf16" in note for note in done.notes)

    assert [await is_hinted(step) for step in (1, 2, 2)] == [False, True, False]
    assert not await is_hinted(3, "F32")


async def test_logs_before_the_first_checkpoint_are_no_fault(saver, trainer, autojump_clock):
    (saver.folder / "runs/today").mkdir(parents=True)
    for name in "runs/today/events.out.tfevents.1", "train.log", "args.json":
        (saver.folder / name).write_text("{}")
    await trio.sleep(70)
    assert trainer.status().state == "waiting"
    await saver.save("checkpoint-1", 1)
    assert await steps(trainer) == [1]


async def test_checkpoints_under_other_names_are_reported(saver, trainer, autojump_clock):
    await saver.save("epoch-1", 1)
    await trio.sleep(15)
    assert "only if it is named checkpoint-N" in trainer.status().reason


RANKS = "rank0.safetensors", "rank1.safetensors"


@pytest.mark.parametrize("is_known_from", ["the last one", "the base"])
async def test_a_checkpoint_whose_second_rank_is_late_is_taken_once_it_is_whole(
    cluster, saver, autojump_clock, is_known_from
):
    is_base = is_known_from == "the base"
    first = await saver.save("../base" if is_base else "step_1", 1, ["config.json", *RANKS])
    trainer = await cluster.trainer(watch=saver.folder, base=first if is_base else None)
    assert len(await steps(trainer, after=5)) == 1
    await saver.save("step_2", 2, ["config.json", RANKS[0]])
    assert len(await steps(trainer, after=70)) == 1 and RANKS[1] in trainer.status().reason
    await saver.save("step_2", 2, RANKS[1:])
    assert (await steps(trainer, after=15))[1:] == [2]
    assert files_of(trainer.status().path).keys() == {"config.json", *RANKS}


async def test_a_smaller_model_is_taken_if_it_is_marked_as_done(saver, trainer, autojump_clock):
    await saver.save("step_1", 1, ["config.json", *RANKS])
    assert await steps(trainer, after=5) == [1]
    await saver.save("step_2", 2, ["config.json", RANKS[0], "STABLE"])
    assert await steps(trainer) == [1, 2]


async def test_a_first_checkpoint_that_is_completed_later_is_published_again(
    saver, trainer, autojump_clock
):
    await saver.save("step_1", 1, ["config.json", RANKS[0]])
    assert await steps(trainer, after=18) == [1]
    await saver.save("step_1", 1, RANKS[1:])
    assert await steps(trainer, after=15) == [1, 1]
    assert files_of(trainer.status().path).keys() == {"config.json", *RANKS}
