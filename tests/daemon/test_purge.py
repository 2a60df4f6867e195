from pulsenet_daemon.departure import purge


def test_a_purge_takes_only_the_links_that_the_node_made_for_sglang(tmp_path):
    copy = "v3-0123abcd"
    others = {"sglang-3": "/opt/model", "sglang-old": copy, "sglang.log": "logs/today"}
    for name, target in ({"sglang": copy, "sglang-2": copy} | others).items():
        (tmp_path / name).symlink_to(target)
    purge(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == others.keys()
