"""What a study would have a site send, made by the site's own code with no network."""

import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from client_app.home import Home
from client_app.site import Site
from fedsift import limits, protocol
from fedsift.common.records import Array
from fedsift.common.words import printable, size
from fedsift.schema import agreement
from fedsift.storage.site import study_id
from fedsift.values import Contribution, Profile, Schema, Terms, Total
from strategies.aggregation import aggregator_for
from strategies.federation.founding import check_classes_listed
from strategies.maths import factors
from strategies.maths.quantising import restored
from strategies.method import method_of
from strategies.statistic import Phase, Totals

_RUN = "0" * 16
_SHOWN = 8
"""Rows of an array, and numbers of a row, unless all are asked for."""


class Preview:
    def __init__(self, home: Home, terms: Terms, scratch: Path, full: bool) -> None:
        """The site's store is `scratch`, so nothing counts as sent or spent.

        It has no budget, which could only make less leave.
        """
        check_classes_listed(terms)
        policy = home.policy.model_copy(update={"hold": False, "budget_up": "none"})
        self._home = replace(home, store=scratch, policy=policy, tells_owner=False)
        self._terms, self._method, self._full = terms, method_of(terms), full

    def lines(self) -> Iterator[str]:
        yield from map(printable, self._asked())
        site = Site.agreeing_to(self._terms, self._home, _RUN)
        blob = site.answer(protocol.Describe(run=_RUN, terms=self._terms, founding=True), 0)
        profile = protocol.Description.unpack(blob).profile
        assert profile is not None
        yield f"\nOn connecting, this would leave ({size(len(blob))}):"
        yield from map(printable, self._profile(profile))
        for note in site.data.notes:
            yield printable(f"Note: {note}.")

        yield (
            "\nThen this. It is made here in this site's own scales; in a run the federation's are"
            " used, which moves the numbers and reveals no more."
        )
        schema = agreement.build([profile], self._method.framed)
        if not self._terms.privacy:
            yield from map(printable, self._contributions(site, schema))
        for local in (True, False):
            totals = self._method.totals(
                schema, 1, aggregator_for(self._terms.privacy).noise, local
            )
            yield from map(printable, self._summands(site, totals))

        yield "\nLast come numbers that depend on the other sites, and so cannot be shown:"
        for line in self._later():
            yield f"  {line}"
        yield f"\nThe study's ID is {study_id(self._terms)}."

    def _asked(self) -> Iterator[str]:
        terms, privacy = self._terms, self._terms.privacy
        rounds = f"up to {terms.rounds}" if terms.rounds else "no"
        standing = ", as a standing federation" if terms.standing else ""
        yield f"The study runs {terms.strategy!r} with {rounds} rounds{standing}."
        seen = "only totals" if terms.masked else "this site's own numbers"
        noise = "with no noise"
        if privacy and privacy.epsilon:
            noise = f"with noise for epsilon {privacy.epsilon:g} and delta {privacy.delta:g}"
        yield f"The coordinator would learn {seen}, {noise}."

        code = terms.model_dump(include={"method", "recipe", "statistics", "options"})
        plan = dict(terms.plan) | dict(terms.training) | code
        for title, entries in (
            ("It reads the data with", dict(terms.reading)),
            ("Its plan is", plan),
        ):
            given = ", ".join(f"{key}={value}" for key, value in entries.items() if value)
            yield from textwrap.wrap(f"{title} {given}.", 100, subsequent_indent="  ")

    def _profile(self, profile: Profile) -> Iterator[str]:
        yield f"  name: {profile.name}"
        yield f"  classes: {', '.join(profile.classes) or 'none named'}"
        if not self._terms.privacy:
            counts = f"{profile.n_train}, {profile.n_unlabelled}, {profile.n_test}"
            yield f"  labelled, unlabelled and test samples: {counts}"
        for name, shape in profile.modalities.items():
            private = " (private)" if name in profile.private else ""
            about = ", ".join(
                f"{key}={value}" for key, value in shape if value and key != "channels"
            )
            yield f"  {name}{private}: {about}"
            moments = profile.moments.get(name)
            for index, channel in enumerate(shape.channels):
                line = f"    {channel}"
                if moments:
                    line += f": mean {moments.mean[index]:.6g}"
                    line += f", variance {moments.variance[index]:.6g}"
                    line += f", of {moments.channel_counts[index]}"
                if channel in profile.wild.get(name, ()):
                    line += ", and that it has a wild value"
                yield line
            if wide := profile.wide.get(name):
                yield from self._numbers("mean and variance", np.array([wide.mean, wide.variance]))

    def _contributions(self, site: Site, schema: Schema) -> Iterator[str]:
        modalities = list(schema.modalities)
        request = protocol.Sign(
            run=_RUN, schema_=schema, modalities=modalities, room=limits.MESSAGE_BYTES
        )
        reply = protocol.Signatures.unpack(site.answer(request, 0))
        for name, contribution in reply.contributions.items():
            yield from self._contribution(name, contribution, schema)

    def _contribution(self, name: str, sent: Contribution, schema: Schema) -> Iterator[str]:
        if sent.moments:
            yield f"  {name}, from {sent.moments.count} samples:"
            yield from self._numbers("mean embedding", sent.moments.mean)
            yield from self._numbers("its variance", sent.moments.variance)
        if signature := sent.signature:
            yield f"  the signature of {name}:"
            for index, vector in enumerate(signature.vectors):
                title = f"vector {index + 1}"
                if signature.classes:
                    label = schema.classes[signature.classes[index]]
                    title = f"the mean of {signature.counts[index]} samples of {label}"
                yield from self._numbers(title, vector)
        if sent.scatter:
            title = f"the scatter about those, from {len(sent.scatter.steps)} directions"
            yield from self._numbers(title, factors.matrix(sent.scatter))
        if sums := sent.wide:
            yield f"  the wide features of {name}:"
            yield from self._numbers("the same classes' means", restored(sums.means))
            yield from self._numbers(
                "the log of the squares about those", restored(sums.log_squares).T
            )
            yield from self._numbers("the leading directions", restored(sums.directions).T)

    def _summands(self, site: Site, totals: Totals) -> Iterator[str]:
        """Each statistic before the model, as if this site were the only one."""
        aggregator = aggregator_for(self._terms.privacy)
        masked = ", masked" if self._terms.masked else ""
        while (statistic := totals.next) and statistic.phase <= Phase.REFINING:
            query = totals.query()
            vector = query.format.encode(site.summands.arrays(totals))
            total = Total(vector=query.format.pack(vector), sites=1, threshold=1)
            if query.format.fields:
                yield f"  The sum of {statistic.name} ({size(query.format.size)}{masked}):"
            for (modality, what), values in query.format.decode(vector).items():
                field = query.format.fields[modality, what]
                title = field.about or what
                if modality:
                    title = f"{modality}: {title}"
                if self._terms.noised:
                    deviation = aggregator.noise(query, total) * np.max(field.step)
                    title += f", before noise of deviation {deviation:.3g} in the total"
                yield from self._numbers(title, values)
            totals.take(total.but(threshold=10**6))  # it holds no noise

    def _later(self) -> Iterator[str]:
        terms = self._terms
        if terms.noised and terms.standing:
            yield "none. What leaves is worked out from the noisy sums above"
        elif terms.noised:
            yield "how many test samples the shared model gets right and wrong, under noise"
        else:
            masked = ", masked" if terms.masked else ""
            yield f"counts and losses that say how well the others' sums fit{masked}"
            yield f"a confusion matrix and histograms of confidence on the test samples{masked}"
        if terms.rounds and terms.plan.upload != "never":
            yield "in each round a loss and a score, and when chosen, changes to trained weights"

    def _numbers(self, title: str, values: Array) -> Iterator[str]:
        yield f"    {title} ({' x '.join(map(str, values.shape))}):"
        rows = np.atleast_2d(values)
        shown = None if self._full else _SHOWN
        for row in rows[:shown]:
            yield f"      {_row_text(row, shown)}"
        if len(rows[:shown]) < len(rows):
            yield "      ..."


def _row_text(row: Array, shown: int | None) -> str:
    """The first numbers of a row. Of one that is mostly zeros, the others with their positions."""
    is_sparse = np.count_nonzero(row) < len(row) / 4
    if is_sparse:
        cells = [f"[{index}] {row[index]:.6g}" for index in np.flatnonzero(row)]
    else:
        cells = [f"{value:.6g}" for value in row]
    more = " ..." if len(cells[:shown]) < len(cells) else ""
    zeros = " (the rest are 0)" if is_sparse else ""
    return " ".join(cells[:shown]) + more + zeros
