"""SCAFFOLD (Karimireddy et al., arXiv:1910.06378): control variates cancel each site's drift.

A site follows g - c_i + c in place of its gradient g. Its variate c_i is the mean of g over its
last round's steps, which under plain SGD is the paper's option II and is defined for any optimiser.
The group's variate c is the mean of the c_i. Sites send c_i itself and not its change, so a reply
that is lost leaves no lasting error in c. The variates travel in float32, whatever the codec.
"""

import numpy as np

from fedsift.common.records import Weights
from strategies.base import Strategy, by_group
from strategies.loop.hooks import Round, Update
from strategies.loop.state import Part
from strategies.maths.averaging import weighted_mean
from strategies.recipe import Recipe as BaseRecipe
from strategies.site.task import Task


class Scaffold(Strategy):
    class Recipe(BaseRecipe):
        def train(self, task: Task) -> Weights:
            shared = task.received
            own = task.memory.get("variate", {}) if shared else {}
            total: Weights = {}
            steps = 0

            def corrected(_: Weights, gradient: Weights) -> Weights:
                nonlocal steps
                steps += 1
                total.update({name: total.get(name, 0) + g for name, g in gradient.items()})
                return {n: g - own.get(n, 0) + shared.get(n, 0) for n, g in gradient.items()}

            trained = task.fit(task.weights, gradient=corrected)
            task.memory["variate"] = {name: each / steps for name, each in total.items()}
            task.send(task.memory["variate"])
            return trained

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:
        super().average(round, part, updates)
        for group, own in by_group(part, updates).items():
            like, old = part.weights(group), part.memory.get(group, {})
            mean = weighted_mean((_fitting(update.arrays, like), update.samples) for update in own)
            share = len(own) / sum(each == group for each in part.members.values())
            part.memory[group] = {
                name: np.asarray(share * new + (1 - share) * old.get(name, new), "f4")
                for name, new in mean.items()
            }
            part.send(group, part.memory[group])


def _fitting(variate: Weights, weights: Weights) -> Weights:
    """A site's arrays are not checked by the loop. A misshapen one counts as zero."""
    return {n: a for n, a in variate.items() if n in weights and a.shape == weights[n].shape}
