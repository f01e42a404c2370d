"""FedAdam (Reddi et al., arXiv:2003.00295), by Flower: Adam on the sites' mean update.

Flower's own rate, 0.1, is larger than most of the weights that it would move here.
"""

from typing import Annotated

from flwr.serverapp import strategy as flower
from pydantic import Field

from fedsift.config import settings
from fedsift.config.settings import Positive, setting
from strategies.flower import FlowerAggregation

Decay = Annotated[float, Field(ge=0, lt=1)]


class FedAdam(FlowerAggregation):
    class Options(settings.Options):
        rate: Positive = setting(0.01, "The coordinator's learning rate.")
        beta1: Decay = setting(0.9, "The decay of the mean of updates.")
        beta2: Decay = setting(0.99, "The decay of the mean of their squares.")
        tau: Positive = setting(0.001, "Updates much smaller than this are not scaled up.")

    options: Options

    def flower_strategy(self) -> flower.FedAvg:
        options = self.options
        return flower.FedAdam(
            eta=options.rate, beta_1=options.beta1, beta_2=options.beta2, tau=options.tau
        )
