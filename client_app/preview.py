"""What a study would have a site send, found by the site's own code with no network."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from client_app.home import Home
from client_app.site import Site
from fedsift import limits, protocol
from fedsift.common.records import Array
from fedsift.models.quantising import restored
from fedsift.values import Contribution, Profile, Terms, Total
from strategies.aggregation import aggregator_for
from strategies.federation.founding import check_classes_listed
from strategies.maths import factors
from strategies.method import method_of
from strategies.statistic import Phase, Totals

_RUN = "0" * 16


class Item(NamedTuple):
    """Some numbers that would leave."""

    modality: str
    about: str
    values: Array
    numbers: int
    label: str = ""
    """The class that they are of, if they are not of all."""
    detail: str = ""
    """Which part of that they are, and with how much noise."""


class Preview:
    def __init__(self, home: Home, terms: Terms, scratch: Path) -> None:
        """The site's store is `scratch`, so nothing counts as sent or spent.

        It has no budget, which could only make less leave, and it stands in for the federation.
        """
        check_classes_listed(terms)
        policy = home.policy.model_copy(update={"hold": False, "budget_up": "none"})
        home = replace(home, store=scratch, policy=policy, tells_owner=False)
        self.terms, self._method = terms, method_of(terms)
        self.site = Site.agreeing_to(terms, home, _RUN)
        blob = self.site.answer(protocol.Describe(run=_RUN, terms=terms, founding=True), 0)
        profile = protocol.Description.unpack(blob).profile
        assert profile is not None
        self.profile: Profile = profile
        self._schema = self._method.schema([profile])

        self.items = [*self._scales()]
        for local in (True, False):
            noise = aggregator_for(terms.privacy).noise
            self.items += self._summands(self._method.totals(self._schema, 1, noise, local))
        if not terms.is_summed:
            self.items += self._contributions()

    def _scales(self) -> Iterator[Item]:
        if self.terms.privacy:  # a visitor's are worked out from its noisy sums
            return
        for name, moments in [*self.profile.moments.items(), *self.profile.wide.items()]:
            of_what = "column" if self.profile.modalities[name].channels else "embedded dimension"
            values = np.array([moments.mean, moments.variance, moments.channel_counts])
            yield Item(name, f"each {of_what}'s mean, variance and count", values, moments.numbers)

    def _contributions(self) -> Iterator[Item]:
        modalities = list(self._schema.modalities)
        request = protocol.Sign(
            run=_RUN, schema_=self._schema, modalities=modalities, room=limits.MESSAGE_BYTES
        )
        reply = protocol.Signatures.unpack(self.site.answer(request, 0))
        for name, contribution in reply.contributions.items():
            yield from self._contribution(name, contribution)

    def _contribution(self, name: str, sent: Contribution) -> Iterator[Item]:
        if moments := sent.moments:
            values = np.array([moments.mean, moments.variance])
            yield Item(name, "the mean and variance of all samples", values, moments.numbers)
        if (signature := sent.signature) and not signature.classes:
            about = "a mean, or the main directions of the samples"
            yield Item(name, about, signature.vectors, signature.vectors.size)
        elif signature:
            for index, number in enumerate(signature.classes):
                label, values = self._schema.classes[number], signature.vectors[index]
                if sent.wide:
                    values = np.r_[values, restored(sent.wide.means)[index]]
                about = f"the mean of {signature.counts[index]} samples of {label}"
                yield Item(name, about, values, values.size + 1, label)
        if sent.scatter:
            numbers = Contribution(scatter=sent.scatter).numbers
            yield Item(name, "how samples vary about those", factors.matrix(sent.scatter), numbers)
        if sent.wide:
            values = np.c_[restored(sent.wide.log_squares), restored(sent.wide.directions)].T
            yield Item(name, "the same, of the wide features", values, values.size)

    def _summands(self, totals: Totals) -> Iterator[Item]:
        """Each statistic before the model."""
        aggregator = aggregator_for(self.terms.privacy)
        while (statistic := totals.next) and statistic.phase <= Phase.REFINING:
            query, arrays = totals.query(), self.site.summands.arrays(totals)
            vector = query.format.encode(arrays)
            total = Total(vector=query.format.pack(vector), sites=1, threshold=1)
            for key, values in query.format.decode(vector).items():
                if key in arrays:
                    field = query.format.fields[key]
                    noise = aggregator.noise(query, total) * float(np.max(field.step))
                    numbers = values.size if self.terms.privacy else int(np.count_nonzero(values))
                    about = field.about or key[1]
                    detail = f". The sum of {statistic.name}: {key[1]}"
                    if noise:
                        detail += f", before noise of deviation {noise:.3g} in the total"
                    yield Item(key[0], statistic.about or about, values, numbers, detail=detail)
            totals.take(total.but(threshold=10**6))  # it holds no noise
