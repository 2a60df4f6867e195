import subprocess
import sys

PROGRAM = """
import time
from concurrent.futures import ThreadPoolExecutor
from pulsenet._client.backlog import Backlog

def publish():
    time.sleep(0.2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(print, "published").result()

Backlog().start(publish)
"""


def test_a_publish_under_way_at_the_end_of_the_program_can_still_use_threads():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], timeout=60) == b"published\n"
