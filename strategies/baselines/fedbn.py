"""FedBN (Li et al., arXiv:2102.07623): FedAvg, but each site keeps its own BatchNorm layers.

Their scales, shifts and running statistics absorb how a site's inputs differ from the others'.
"""

import logging

from fedsift.common.records import Weights
from fedsift.values import Training
from strategies.base import Strategy
from strategies.recipe import Recipe as BaseRecipe

log = logging.getLogger("fedsift")
_MARK = "running_mean"


class FedBN(Strategy):
    class Recipe(BaseRecipe):
        def private_layers(self, weights: Weights) -> list[str]:
            layers = {name.rpartition(".")[0] for name in weights if name.endswith(_MARK)}
            return [name for name in weights if name.rpartition(".")[0] in layers]

    def encoder_training(self) -> Training:
        training = super().encoder_training()
        return training.but(encoder="batch-norm") if training.encoder == "auto" else training

    def check(self, sites: dict[str, list[str]], complete: bool) -> None:
        super().check(sites, complete)
        if self.settings.encoder in ("head", "mlp", "cnn", "lstm"):
            log.warning("'%s' has no BatchNorm, so fedbn is fedavg.", self.settings.encoder)
