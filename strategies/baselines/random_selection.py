"""FedAvg with partial participation: each round, a random share of the sites upload everything."""

from fedsift.config import settings
from fedsift.config.settings import Share, setting
from strategies.base import Strategy, by_site
from strategies.hooks import Bid, Round
from strategies.maths.selection import share_of


class RandomSelection(Strategy):
    name = "random"

    class Options(settings.Options):
        fraction: Share = setting(0.2, "The share of sites that upload in a round.")

    options: Options

    def select(self, round: Round) -> list[Bid]:
        sites = list(by_site(round.bids).values())
        drawn = round.rng.permutation(len(sites))[: share_of(len(sites), self.options.fraction)]
        return [bid for index in drawn for bid in sites[index]]
