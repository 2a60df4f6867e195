"""In a process of its own, since logging is set up once for each."""

import json
import subprocess
import sys

from daemon.status.samples import AWKWARD, AWKWARD_AS_TEXT

SCRIPT = """
import logging, sys
from pulsenet_cli.output import terminal

terminal.start_logging(sys.argv[1])
for name in "libp2p.network.swarm", "httpx", "httpcore.http11":
    logging.getLogger(name).error("noise")
log = logging.getLogger("pulsenet.network")
log.info("Linked to %s.", sys.argv[2], extra={"figures": {"version": 3}})
terminal.note("Error: No.")
try:
    raise ValueError(sys.argv[2])
except ValueError:
    log.exception("A bug.")
"""


def logged(log_format):
    command = [sys.executable, "-c", SCRIPT, log_format, AWKWARD]
    return subprocess.run(command, capture_output=True, check=True).stderr.decode().split("\n")[:-1]


def test_another_hosts_words_cannot_begin_a_line_of_the_log_and_libraries_are_quiet():
    linked, error, bug, *trace = logged("text")
    assert linked.endswith(f" Linked to {AWKWARD_AS_TEXT}.")
    assert error == "Error: No." and bug.endswith(" A bug.")
    assert trace and all(line.startswith("  ") and line.isprintable() for line in trace)


def test_every_line_of_a_json_log_is_an_object():
    lines = logged("json")
    linked, error, bug = map(json.loads, lines)
    assert all(line.isprintable() for line in lines)
    assert (linked["message"], linked["version"]) == (f"Linked to {AWKWARD}.", 3)
    assert [each["level"] for each in (linked, error, bug)] == ["info", "error", "error"]
    assert "ValueError" in bug["traceback"] and linked["time"].endswith("+00:00")
