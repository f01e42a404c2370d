"""FedAvg (McMahan et al., arXiv:1602.05629): every encoder from every site, each round."""

from strategies.base import Strategy


class FedAvg(Strategy):
    """The base class's hooks, unchanged."""
