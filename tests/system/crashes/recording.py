"""A scenario played with no fault, and the scene ahead of each of its mutations."""

from typing import NamedTuple

from system.crashes.stage import Scene, prepare
from system.crashes.watching import Mutation


class Moment(NamedTuple):
    scene: Scene
    upcoming: Mutation | None


class Recording:
    def __init__(self, scenario):
        self.scenario, self.perform, self.moments = scenario, prepare(scenario), []
        self.perform(self._record)

    def ahead_of(self, is_wanted):
        return [n for n, moment in enumerate(self.moments[:-1]) if is_wanted(moment.upcoming)]

    async def _record(self, stage):
        stage.on_mutation = lambda mutation: self.moments.append(Moment(stage.scene(), mutation))
        await stage.play(self.scenario.during)
        stage.on_mutation(None)
