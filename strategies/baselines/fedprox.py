"""FedProx (Li et al., arXiv:1812.06127): FedAvg, with a pull towards the shared weights."""

from typing import Annotated

from pydantic import Field

from fedsift.common.records import Weights
from fedsift.config import settings
from fedsift.config.settings import setting
from strategies.base import Strategy
from strategies.recipe import Recipe as BaseRecipe
from strategies.site.task import Task


class FedProx(Strategy):
    class Options(settings.Options):
        mu: Annotated[float, Field(ge=0)] = setting(
            0.1, "Adds mu / 2 * |w - shared|^2 to the loss. A head's features count as of length 1."
        )

    class Recipe(BaseRecipe):
        def train(self, task: Task) -> Weights:
            return task.fit(task.weights, pull=self.options.mu)
