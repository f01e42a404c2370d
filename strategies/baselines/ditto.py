"""Ditto (Li et al., arXiv:2012.04221): FedAvg, and beside it a personal model at each site.

The personal weights v minimise the site's loss + lambda / 2 * |v - shared|^2. They go on from round
to round, make the site's predictions, and are never sent. The coordinator's half is FedAvg's.
"""

from typing import Annotated

from pydantic import Field

from fedsift.common.records import Weights
from fedsift.config import settings
from fedsift.config.settings import setting
from strategies.base import Strategy
from strategies.recipe import Recipe as BaseRecipe
from strategies.site.task import Task


class Ditto(Strategy):
    class Options(settings.Options):
        pull: Annotated[float, Field(ge=0)] = setting(
            0.1, "The paper's lambda: 0 is training alone, and a large one is FedAvg."
        )

    class Recipe(BaseRecipe):
        def train(self, task: Task) -> Weights:
            if len(task.targets):  # a site with no labels has the shared model
                task.memory["personal"] = task.fit(self.personal(task), pull=self.options.pull)
            return super().train(task)

        def personal(self, task: Task) -> Weights:
            return task.memory.get("personal", task.weights)
