"""FL-FD, a re-implementation: FedAvg on one network that fuses the inputs.

Modalities are stacked as channels, with zeros for a missing one. The original first turns signals
into images; this does not.
"""

from fedsift.values import Training
from strategies.base import Strategy


class FLFD(Strategy):
    name = "fl-fd"

    def encoder_training(self) -> Training:
        return super().encoder_training().but(joint="inputs")
