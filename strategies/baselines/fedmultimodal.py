"""FedMultimodal, a re-implementation: FedAvg on one network that fuses decisions.

A linear layer reads the branches' logits, with zeros for a missing one. There is no attention.
"""

from fedsift.values import Plan
from strategies.base import Strategy


class FedMultimodal(Strategy):
    def plan(self) -> Plan:
        return super().plan().but(joint="decisions")
