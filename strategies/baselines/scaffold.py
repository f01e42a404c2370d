"""SCAFFOLD (Karimireddy et al., arXiv:1910.06378): control variates cancel each site's drift.

A site follows g - c_i + c in place of its gradient g. Its variate c_i is the mean of g over its
last round's steps, which under plain SGD is the paper's option II and is defined for any optimiser.
The group's variate c is the mean of the c_i. Sites send c_i itself and not its change, so a reply
that is lost leaves no lasting error in c. The variates travel in float32, whatever the codec.
"""

import numpy as np

from fedsift.common.records import Weights
from strategies.base import Strategy, by_group
from strategies.hooks import Round, Update
from strategies.maths.averaging import weighted_mean
from strategies.parts import Part
from strategies.recipe import Recipe as BaseRecipe
from strategies.site.task import Task


class Scaffold(Strategy):
    class Recipe(BaseRecipe):
        def train(self, task: Task) -> Weights:
            shared = task.received
            local = task.memory.get("variate", {}) if shared else {}
            total: Weights = {}
            steps = 0

            def corrected(_: Weights, gradient: Weights) -> Weights:
                nonlocal steps
                steps += 1
                result = {}
                for name, array in gradient.items():
                    total[name] = total.get(name, 0) + array
                    result[name] = array - local.get(name, 0) + shared.get(name, 0)
                return result

            trained = task.fit(task.weights, gradient=corrected)
            task.memory["variate"] = {name: array / steps for name, array in total.items()}
            task.send(task.memory["variate"])
            return trained

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:
        super().average(round, part, updates)
        for group, senders in by_group(part, updates).items():
            like = part.weights(group)
            mean = weighted_mean((_fitting(sent.arrays, like), sent.samples) for sent in senders)
            share = len(senders) / list(part.members.values()).count(group)
            old = part.memory.get(group, {})
            part.memory[group] = {
                name: np.asarray(share * new + (1 - share) * old.get(name, new), "f4")
                for name, new in mean.items()
            }
            part.send(group, part.memory[group])


def _fitting(variate: Weights, weights: Weights) -> Weights:
    """The arrays that have the weights' shapes. Nothing else checks that; others count as zero."""
    shapes = {name: array.shape for name, array in weights.items()}
    return {name: array for name, array in variate.items() if array.shape == shapes.get(name)}
