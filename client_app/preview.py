"""What a study would have a site send, made by the site's own code with no network."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from client_app import consent
from client_app.guarded import Guarded
from client_app.home import Home
from client_app.site import Site
from client_app.store import Store
from fedsift import limits, protocol
from fedsift.common.records import Array
from fedsift.common.words import printable, size
from fedsift.errors import UserError
from fedsift.schema import agreement
from strategies.sift import factors
from strategies.sift.summed.course import OPTIONAL
from strategies.sift.summed.exact import Exact
from strategies.sift.summed.noisy import Noisy
from strategies.sift.summed.run import CLASSES_NEEDED

_SHOWN = 8
_SUMS = {
    "whole": "1 if it has every class, and 1 for itself",
    "votes": "for each channel, a 1 at its order of magnitude",
    "powers": "for each channel: the number of values, their sum, and their sum of squares",
    "values": "for each column or channel, a histogram over orders of magnitude and categories",
    "distances": "a histogram of the embeddings' distances from a centre",
    "counts": "class counts, and weights that follow from them",
    "means": "each class's mean embedding, times its weight",
    "sums": "each class's sum of clipped embeddings",
    "variances": "the spread of each dimension, within classes and between them",
    "diagonal": "the spread of each dimension within classes",
    "products": "how the dimensions vary together",
    "trust": "the sum of its classes' weights",
}


class Preview:
    def __init__(self, home: Home, study: protocol.Describe, scratch: Path, full: bool) -> None:
        """Replies are logged in `scratch`, so nothing counts as sent or spent. A budget could
        only make less leave.
        """
        assert study.plan
        unheld = home.policy.model_copy(update={"hold": False, "budget_up": "none"})
        role = Guarded if study.privacy else Site
        self._site = role(replace(home, store=scratch, policy=unheld), Store(scratch, study.run))
        self._site.previewed = True
        self._study, self._plan, self._full = study, study.plan, full

    def lines(self) -> Iterator[str]:
        study, plan = self._study, self._plan
        yield from map(printable, self._asked())
        asked = study.but(sums=plan.signature == "sums", version=protocol.VERSION)
        blob = self._site.answer(asked, 0)
        site = protocol.Description.unpack(blob)
        yield f"\nOn connecting, this would leave ({size(len(blob))}):"
        yield from map(printable, self._described(site))
        if study.privacy and study.privacy.epsilon and not site.classes:
            raise UserError(CLASSES_NEEDED)
        if self._site.unlisted:
            yield printable(f"Note: {self._site.unlisted}.")
        frame = agreement.build([site], plan)
        yield (
            "\nThen this. It is made here in this site's own scales; in a run the federation's are"
            " used, which moves the numbers and reveals no more."
        )
        sums = self._summands(frame) if study.privacy else self._signed(frame)
        yield from map(printable, sums)
        yield "\nLast come numbers that depend on the other sites, and so cannot be shown:"
        yield from (f"  {each}" for each in self._later())
        yield f"\nThe study's ID is {consent.id_of(study)}."

    def _asked(self) -> Iterator[str]:
        study, privacy, reading = self._study, self._study.privacy, self._study.reading
        rounds = f"up to {study.rounds}" if study.rounds else "no"
        yield f"The study runs {study.strategy!r} with {rounds} rounds."
        masks = "only totals" if privacy and privacy.secure_sum else "this site's own numbers"
        noise = "with no noise"
        if privacy and privacy.epsilon:
            noise = f"with noise for epsilon {privacy.epsilon:g} and delta {privacy.delta:g}"
        yield f"The coordinator would learn {masks}, {noise}."
        for title, record in (("It reads the data with", reading), ("Its plan is", self._plan)):
            given = ", ".join(f"{key}={value}" for key, value in record if value)
            yield from textwrap.wrap(f"{title} {given}.", 100, subsequent_indent="  ")

    def _described(self, site: protocol.Description) -> Iterator[str]:
        yield f"  name: {site.name}"
        yield f"  classes: {', '.join(site.classes) or 'none named'}"
        if not self._study.privacy:
            counts = f"{site.n_train}, {site.n_unlabelled}, {site.n_test}"
            yield f"  labelled, unlabelled and test samples: {counts}"
        for name, shape in site.modalities.items():
            about = ", ".join(f"{k}={v}" for k, v in shape if v and k != "channels")
            yield f"  {name}{' (private)' * (name in site.private)}: {about}"
            own = site.moments.get(name)
            for at, channel in enumerate(shape.channels):
                line = f"    {channel}"
                if own:
                    count = own.count if own.counts is None else own.counts[at]
                    line += (
                        f": mean {own.mean[at]:.6g}, variance {own.variance[at]:.6g}, of {count}"
                    )
                yield line + ", and that it has a wild value" * (channel in site.wild.get(name, ()))
            if wide := site.wide.get(name):
                yield from self._numbers("mean and variance", np.array([wide.mean, wide.variance]))

    def _signed(self, frame: protocol.Schema) -> Iterator[str]:
        room = limits.MESSAGE_BYTES
        request = protocol.Sign(run=self._study.run, schema_=frame, plan=self._plan, room=room)
        sent = protocol.Signatures.unpack(self._site.answer(request, 0))
        for name, moments in sent.moments.items():
            yield f"  {name}, from {moments.count} samples:"
            yield from self._numbers("mean embedding", moments.mean)
            yield from self._numbers("its variance", moments.variance)
        for name, signature in sent.signatures.items():
            yield f"  the signature of {name}:"
            titles = [
                f"the mean of {count} samples of {frame.classes[at]}"
                for at, count in zip(signature.classes, signature.counts, strict=True)
            ]
            for at, vector in enumerate(signature.vectors):
                yield from self._numbers(titles[at] if titles else f"vector {at + 1}", vector)
            if scatter := sent.scatters.get(name):
                title = f"the scatter about those, from {len(scatter.steps)} directions"
                yield from self._numbers(title, factors.matrix(scatter))

    def _summands(self, frame: protocol.Schema) -> Iterator[str]:
        privacy, site = self._study.privacy, self._site
        assert privacy and isinstance(site, Guarded)
        kind = Noisy if privacy.epsilon else Exact
        course = kind(frame, self._plan, self._study.reading, privacy, 1)
        site.agree(protocol.Setup(run=self._study.run, schema_=frame, plan=self._plan))
        while (stage := course.stage) not in OPTIONAL:
            form = course.format(stage)
            vector = form.encode(site.summand(course, set(frame.modalities), []))
            yield f"  The sum of {stage} ({size(form.size)}{', masked' * privacy.secure_sum}):"
            for (name, what), values in form.decode(vector).items():
                title = f"{name}: " * bool(name) + _SUMS[what]
                if isinstance(course, Noisy):
                    deviation = course.sigma(stage) * form.fields[name, what].step
                    title += f", before noise of deviation {deviation:.3g} in the total"
                yield from self._numbers(title, values)
            course.take([protocol.Total(vector=form.pack(vector), sites=1, threshold=10**6)])

    def _later(self) -> Iterator[str]:
        privacy = self._study.privacy
        if privacy and privacy.epsilon:
            yield "how many test samples the shared model gets right and wrong, under noise"
            return
        masked = ", masked" * bool(privacy)
        yield f"counts and losses that say how well the others' sums fit{masked}"
        yield f"a confusion matrix and histograms of confidence on the test samples{masked}"
        if self._study.rounds and self._plan.upload != "never":
            yield "in each round a loss and a score, and when chosen, changes to trained weights"

    def _numbers(self, title: str, values: Array) -> Iterator[str]:
        yield f"    {title} ({' x '.join(map(str, values.shape))}):"
        rows: Sequence[Array] = list(np.atleast_2d(values))
        for row in rows if self._full else rows[:_SHOWN]:
            if sparse := bool(np.count_nonzero(row) < len(row) / 4):
                cells = [f"[{at}] {row[at]:.6g}" for at in np.flatnonzero(row)]
            else:
                cells = [f"{each:.6g}" for each in row]
            more = " ..." * (len(cells) > _SHOWN and not self._full)
            shown = " ".join(cells if self._full else cells[:_SHOWN])
            yield f"      {shown}{more}{' (the rest are 0)' * sparse}"
        if len(rows) > _SHOWN and not self._full:
            yield "      ..."
