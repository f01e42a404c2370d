"""FedAdam (Reddi et al., arXiv:2003.00295): the coordinator runs Adam on the mean update.

With d the weighted mean of the sites' updates, and no correction for bias, as in the paper:

    m = beta1 m + (1 - beta1) d,    v = beta2 v + (1 - beta2) d^2,    w += rate m / (sqrt(v) + tau)

Sites train as under FedAvg, so the recipe is the plain one.
"""

from typing import Annotated

import numpy as np
from pydantic import Field

from fedsift.config import settings
from fedsift.config.settings import Positive, setting
from strategies.base import Strategy, by_group, mean_difference
from strategies.hooks import Round, Update
from strategies.maths.averaging import is_learned
from strategies.parts import Part

Decay = Annotated[float, Field(ge=0, lt=1)]


class FedAdam(Strategy):
    class Options(settings.Options):
        rate: Positive = setting(0.01, "The coordinator's learning rate.")
        beta1: Decay = setting(0.9, "The decay of the mean of updates.")
        beta2: Decay = setting(0.99, "The decay of the mean of their squares.")
        tau: Positive = setting(0.001, "Updates much smaller than this are not scaled up.")

    options: Options

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:
        rate, beta1, beta2, tau = self.options.model_dump().values()
        for group, members in by_group(part, updates).items():
            step = mean_difference(members)
            moments = part.memory.setdefault(group, {})
            for name in filter(is_learned, step):  # BatchNorm's statistics are only averaged
                m, v = moments.get(name, (0, tau**2))
                m = beta1 * m + (1 - beta1) * step[name]
                v = beta2 * v + (1 - beta2) * step[name] ** 2
                moments[name] = m, v
                step[name] = rate * m / (np.sqrt(v) + tau)
            part.move(group, step)
