"""Clustered federated learning (Sattler et al., arXiv:1910.01991).

A group splits in two when its sites' updates cancel out but stay large. Both thresholds are shares
of the largest update that the group has seen, so they hold for any encoder.
"""

import numpy as np

from fedsift.config import settings
from fedsift.config.settings import Share, setting
from strategies.base import Strategy, by_group
from strategies.hooks import Round, Update
from strategies.maths.averaging import flatten
from strategies.maths.distances import cosine
from strategies.maths.grouping import agglomerate
from strategies.parts import Part


class CFL(Strategy):
    class Options(settings.Options):
        small: Share = setting(0.25, "The mean update must be below this share of the peak.")
        large: Share = setting(0.5, "The largest update must be above this share of the peak.")

    options: Options

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:
        for group, members in by_group(part, updates).items():
            vectors = np.array([flatten(update.difference()) for update in members])
            mean = np.average(vectors, axis=0, weights=[update.samples for update in members])
            largest = float(np.linalg.norm(vectors, axis=1).max())
            peak = max(largest, part.memory.get(str(group), 0))
            part.memory[str(group)] = peak
            stalled = np.linalg.norm(mean) < self.options.small * peak
            if len(members) > 2 and stalled and largest > self.options.large * peak:
                sides = agglomerate(cosine(vectors), "complete", k=2).labels
                leaving = [members[index].site for index in np.flatnonzero(sides)]
                part.memory[str(part.split_off(leaving))] = peak
        super().average(round, part, updates)
