"""MMFed, a re-implementation: FedAvg on one network that fuses features.

The branches' features are concatenated, with zeros for a missing one. There is no co-attention.
"""

from fedsift.values import Training
from strategies.base import Strategy


class MMFed(Strategy):
    def encoder_training(self) -> Training:
        return super().encoder_training().but(joint="features")
