"""A strategy with its own selection rule: those who have most to teach, per byte, upload."""

from strategies import BaseOptions, Bid, Plan, Round, Strategy, setting


class Needy(Strategy):
    class Options(BaseOptions):
        uploads: int = setting(2, "Uploads of each modality in a round.")

    def plan(self) -> Plan:
        # Sites bid from a forward pass, and only the chosen ones train.
        return super().plan().but(train="on-collect", bits=8)

    def select(self, round: Round) -> list[Bid]:
        def worth(bid: Bid) -> float:
            return bid.loss * bid.samples * bid.waited / bid.size

        chosen = []
        for modality in sorted({bid.modality for bid in round.bids}):
            bids = [bid for bid in round.bids if bid.modality == modality]
            chosen += sorted(bids, key=worth, reverse=True)[: self.options.uploads]
        return chosen
