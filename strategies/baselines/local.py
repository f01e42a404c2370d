"""No federation: each site trains its own encoders, and sends only scores."""

from fedsift.values import Plan, Training
from strategies.base import Strategy


class Local(Strategy):
    def plan(self) -> Plan:
        return super().plan().but(upload="never")

    def encoder_training(self) -> Training:
        return super().encoder_training().but(keep_trained=True)
