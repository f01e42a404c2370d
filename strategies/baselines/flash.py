"""FLASH, a re-implementation: branches and a shared last layer; a site uploads one random part."""

from fedsift.values import Training
from strategies.base import Strategy, by_site
from strategies.hooks import Bid, Round


class Flash(Strategy):
    def encoder_training(self) -> Training:
        return super().encoder_training().but(joint="features")

    def select(self, round: Round) -> list[Bid]:
        return [bids[round.rng.integers(len(bids))] for bids in by_site(round.bids).values()]
