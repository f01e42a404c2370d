"""The one exit. No reply leaves by another way; a refusal is a code and a fixed sentence.

`screening.py` limits what goes into a reply. Here, whatever the run's privacy or the owner
withholds is taken out of it, the allowance of numbers and the budget are enforced, and the reply is
logged.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeVar

import numpy as np

from client_app.allowance import WHOLE_SITE, Allowance
from client_app.local_data import LocalData
from client_app.sent_log import SentLog
from fedsift import limits, protocol
from fedsift.config.policy import Policy, budget_of
from fedsift.errors import UserError
from fedsift.privacy.vectors import Arrays
from fedsift.protocol import Reply, Request
from fedsift.values import Contribution, FinalScores, Profile, Schema, Terms
from strategies.site.summaries import most_directions

T = TypeVar("T")

CONTRIBUTIONS, TRIALS = "contributions", "trials"
_AGGREGATED = (
    protocol.Summand | protocol.Keys | protocol.Shares | protocol.Confirmation | protocol.Reveal
)


class Release:
    def __init__(
        self, policy: Policy, terms: Terms, data: LocalData, log: SentLog, allowance: Allowance
    ) -> None:
        self._policy, self._terms, self._data, self._log = policy, terms, data, log
        self.allowance = allowance

    def summand(self, statistic: str, arrays: Arrays, schema: Schema) -> Arrays:
        """What may leave of a statistic. It comes here before the aggregator masks it."""
        numbers: Counter[str] = Counter()
        for (name, _), array in arrays.items():
            numbers[name] += self.allowance.count(array)
        admitted = self.allowance.admit(f"sum of {statistic}", numbers, schema)
        return {key: array for key, array in arrays.items() if key[0] in admitted}

    def scores(self, scores: FinalScores) -> FinalScores:
        """Without the sums over test samples, if too few patients stand behind those."""
        samples, fewest = self._data.samples, self._data.reading.fewest("table")
        is_few = len(np.unique(samples.units[samples.test_rows])) < fewest
        return scores.but(sums=None) if is_few else scores

    def send(self, request: Request, received: int, reply: Reply) -> tuple[Reply, bytes]:
        """The reply as it leaves, and its bytes. Raises UserError if the budget lets none leave."""
        reply = (
            self._hidden(reply) if self._terms.privacy else self._without_withheld(request, reply)
        )
        round = None
        if isinstance(request, protocol.Offer | protocol.Collect):
            assert isinstance(reply, protocol.Uploads)
            reply, round = _within(reply, request.room), request.round

        packed = reply.pack()
        self._check_budget(len(packed), round)
        if self._policy.log_contents:
            self._log.keep(reply, packed)
        self._log.record(request, received, reply, packed, round)
        return reply, packed

    def _hidden(self, reply: Reply) -> Reply:
        """Under a secure sum or noise, only the layout leaves, and what the aggregator has made.

        A visitor's contributions are worked out from its noisy sums alone.
        """
        match reply:
            case protocol.Scores():
                return protocol.Scores()
            case protocol.Closed():
                return reply.but(scores=None)
            case protocol.Signatures() if self._terms.noised and self._terms.standing:
                return reply
        if not isinstance(reply, protocol.Description | _AGGREGATED):
            raise UserError("A reply was held back: the run's privacy does not cover it.")
        return reply

    def _without_withheld(self, request: Request, reply: Reply) -> Reply:
        if isinstance(reply, protocol.Description) and reply.profile:
            return reply.but(profile=self._within_allowance(reply.profile))
        if isinstance(reply, protocol.Closed) and reply.scores:
            return reply.but(scores=self.scores(reply.scores))
        if isinstance(reply, protocol.Signatures):
            return reply.but(contributions=self._safe(reply.contributions))
        if isinstance(reply, protocol.Scores) and reply.trials is not None:
            assert isinstance(request, protocol.Step)
            item = (
                f"trials of round {request.round}" if isinstance(reply, protocol.Bids) else TRIALS
            )
            numbers = {WHOLE_SITE: self.allowance.count(reply.trials)}
            # They are of the site's whole model.
            if not (self._data.shares_everything and self.allowance.admit(item, numbers)):
                reply = reply.but(trials=None)
        if isinstance(reply, protocol.Uploads):
            return self._without_withheld_parts(reply)
        return reply

    def _within_allowance(self, profile: Profile) -> Profile:
        numbers = {name: moments.numbers for name, moments in profile.moments.items()}
        return profile.but(moments=_only(profile.moments, self.allowance.admit("scales", numbers)))

    def _safe(self, contributions: Mapping[str, Contribution]) -> dict[str, Contribution]:
        shareable = _only(contributions, self._data.described.shareable)
        numbers = {
            name: sent.numbers for name, sent in shareable.items() if self._hides_rows(name, sent)
        }
        return _only(contributions, self.allowance.admit(CONTRIBUTIONS, numbers))

    def _without_withheld_parts(self, reply: protocol.Uploads) -> protocol.Uploads:
        allowed = (
            set() if self._terms.plan.upload == "never" else set(self._data.training.summarised)
        )
        if self._terms.training.joint and allowed:  # it has read nothing that is withheld
            return reply
        if isinstance(reply, protocol.Bids):
            reply = reply.but(bids=_only(reply.bids, allowed))
        return reply.but(updates=_only(reply.updates, allowed), arrays=_only(reply.arrays, allowed))

    def _hides_rows(self, modality: str, contribution: Contribution) -> bool:
        """Whether its scatter has too few directions to span the samples."""
        if contribution.scatter is None:
            return contribution.wide is None
        training = self._data.training
        if modality not in training.summarised:
            return False
        patients = training.headcount(modality, training.summarised[modality])
        fewest = self._data.reading.fewest(training.samples.columns[modality].kind)
        wide_rank = contribution.wide.rank if contribution.wide else 0
        return max(len(contribution.scatter.steps), wide_rank) <= most_directions(patients, fewest)

    def _check_budget(self, size: int, round: int | None) -> None:
        budget = budget_of(self._policy)
        if size > limits.MESSAGE_BYTES:
            raise UserError(f"A reply was held back: {limits.TOO_LARGE_A_MESSAGE}")
        if budget.up is not None and self._log.spent()[0] + size > budget.up:
            raise UserError(f"A reply was held back: it would pass budget-up={budget.up}.")
        limit = None if round is None else budget.round_up
        if limit is not None and self._log.sent_in(round) + size > limit:
            raise UserError(f"A reply was held back by round-budget-up={limit}.")


def _only(entries: Mapping[str, T], allowed: Collection[str]) -> dict[str, T]:
    return {name: entry for name, entry in entries.items() if name in allowed}


def _within(reply: protocol.Uploads, room: int) -> protocol.Uploads:
    """Without each update whose arrays do not fit into `room` bytes, and arrays with no update."""
    updates, arrays = dict(reply.updates), {}
    for part in sorted(set(reply.arrays) & set(updates)):
        size = len(protocol.Uploads(arrays={part: reply.arrays[part]}).pack())
        if size <= room:
            arrays[part] = reply.arrays[part]
            room -= size
        else:
            del updates[part]
    return reply.but(updates=updates, arrays=arrays)
