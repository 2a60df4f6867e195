"""A fuzz target: a module of checks, which its `SEEDS` list as `(check, *arguments)`.

A *case* is one such call as msgpack. Its arguments are bytes or natural numbers. A check may raise
pulsenet's own errors, and anything else is a finding.
"""

from importlib import import_module
from pathlib import Path

import msgpack

from pulsenet._errors import PulsenetError
from system.fuzz import mutation

NAMES = sorted(path.stem for path in Path(__file__).with_name("targets").glob("*.py"))
LONGEST_ERROR = 5000


class Target:
    def __init__(self, name):
        calls = import_module(f"system.fuzz.targets.{name}").SEEDS
        self._checks = {check.__name__: check for check, *_ in calls}
        self.seeds = [msgpack.packb([check.__name__, *arguments]) for check, *arguments in calls]

    def accepts(self, case):
        name, *arguments = msgpack.unpackb(case)
        try:
            self._checks[name](*arguments)
        except PulsenetError as error:
            assert len(str(error).encode()) <= LONGEST_ERROR, "An error repeats its input in full."
            return False
        return True

    def mutate(self, case, draw, mutate_bytes=None):
        name, *arguments = msgpack.unpackb(case)
        at = draw.randrange(len(arguments))
        mutator = mutation.Mutator(draw, mutate_bytes)
        if isinstance(arguments[at], bytes):
            arguments[at] = mutator.data(arguments[at])
        else:
            arguments[at] = mutator.number(arguments[at]) % 2**32
        return msgpack.packb([name, *arguments])
