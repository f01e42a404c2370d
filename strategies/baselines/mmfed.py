"""MMFed, a re-implementation: FedAvg on one network that fuses features.

The branches' features are concatenated, with zeros for a missing one. There is no co-attention.
"""

from fedsift.values import Plan
from strategies.base import Strategy


class MMFed(Strategy):
    def plan(self) -> Plan:
        return super().plan().but(joint="features")
