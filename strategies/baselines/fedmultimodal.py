"""FedMultimodal, a re-implementation: FedAvg on one network that fuses decisions.

A linear layer reads the branches' logits, with zeros for a missing one. There is no attention.
"""

from fedsift.values import Training
from strategies.base import Strategy


class FedMultimodal(Strategy):
    def encoder_training(self) -> Training:
        return super().encoder_training().but(joint="decisions")
