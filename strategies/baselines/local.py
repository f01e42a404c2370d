"""No federation: each site trains its own encoders, and sends only scores."""

from fedsift.values import Plan
from strategies.base import Strategy


class Local(Strategy):
    def plan(self) -> Plan:
        return super().plan().but(upload="never", keep_trained=True)
