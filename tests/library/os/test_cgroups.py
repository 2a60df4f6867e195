import os

import pytest

from pulsenet._os import cgroups

V2, V1 = "0::/a/b\n", "4:memory:/a\n1:cpu,cpuacct:/a\n0::/\n"


@pytest.fixture
def limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))

    def write(membership, texts):
        for name, text in ({"membership": membership} | texts).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("membership", "texts", "cores"),
    [
        ("", {}, 96),
        (V2, {"a/b/cpu.max": "max 100000\n"}, 96),
        (V2, {"a/b/cpu.max": "250000 100000\n"}, 3),
        (V2, {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "1000 100000\n"}, 1),
        (V2, {"cpu.max": "400000 100000\n", "c/cpu.max": "1 1\n"}, 4),
        (V2, {"a/cpu.max": "200 1\n"}, 96),
        (V1, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        (V1, {"cpu/a/cpu.cfs_quota_us": "-1\n", "cpu/a/cpu.cfs_period_us": "100000\n"}, 96),
    ],
)
def test_the_cores_are_the_least_that_any_group_or_the_affinity_allows(
    limit, membership, texts, cores
):
    limit(membership, texts)
    assert cgroups.cores() == cores


def test_the_memory_is_the_least_that_any_group_or_the_host_has(limit):
    installed = cgroups.memory_bytes()
    limit(V2, {"a/b/memory.max": "max\n", "memory.max": str(2 * installed)})
    assert cgroups.memory_bytes() == installed
    limit(V2, {"a/memory.max": "5000\n"})
    assert cgroups.memory_bytes() == 5000
    limit(V1, {"memory/a/memory.limit_in_bytes": "7000\n"})
    assert cgroups.memory_bytes() == 7000


def test_what_is_available_counts_a_groups_caches_as_free(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMINFO", tmp_path / "meminfo")
    limit("", {"meminfo": "MemTotal:  90 kB\nMemAvailable:  50 kB\nHugePages_Total: 0\n"})
    assert cgroups.available_bytes() == 51_200
    limit(V2, {"a/memory.max": "9000", "a/memory.stat": "anon 3000\nfile 5000\nshmem 1000\n"})
    assert cgroups.available_bytes() == 5000
    used = "total_cache 900\ntotal_rss 2000\ntotal_shmem 500\n"
    limit(V1, {"memory/a/memory.limit_in_bytes": "7000", "memory/a/memory.stat": used})
    assert cgroups.available_bytes() == 4500
