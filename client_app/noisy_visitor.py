"""A visitor under epsilon. It makes every sum alone, and sends what follows from the noisy ones."""

import hashlib

import numpy as np

from client_app.guarded import Guarded
from client_app.store import Generation
from client_app.visitor import Visitor
from fedsift import protocol
from fedsift.errors import UserError
from fedsift.maths import metrics
from fedsift.privacy import accounting
from fedsift.schema import tables
from strategies.sift import factors
from strategies.sift.summed.noisy import Noisy


class NoisyVisitor(Visitor, Guarded):
    ANSWERS = protocol.VISITING

    def greet(self, request: protocol.Greet) -> protocol.Greeting:
        if not request.privacy or not request.privacy.epsilon or request.privacy.secure_sum:
            raise UserError("The coordinator offers a secure sum, which no visit can have.")
        return super().greet(request)

    def _new_edition(self, request: protocol.Greet) -> bool:
        """With too little left for new sums, the old ones stand. The site still gets a model."""
        assert request.privacy and request.privacy.epsilon
        whole = accounting.rho_of(request.privacy.epsilon, request.privacy.delta)
        if able := self._lifetime.allows(whole):
            self._store.drop("drawn-*")
        return able or not self._visit.edition

    def _description(self, request: protocol.Describe) -> protocol.Description:
        assert request.plan
        bare = super()._description(request)
        layout = protocol.Schema(
            classes=bare.classes,
            multi_label=bare.multi_label,
            modalities=bare.modalities,
            moments={},
        )
        course = self._alone(layout, request.plan, ("scales",))
        shapes = {
            name: shape.but(frame_width=0)
            if name in course.schema.moments
            else self._unscaled(name)
            for name, shape in course.schema.modalities.items()
        }
        return bare.but(modalities=shapes, moments=course.schema.moments)

    def _unscaled(self, name: str) -> protocol.Shape:
        """A column of categories must not pass for numbers, or other sites would be refused."""
        shape, own = self._layout(name), self._samples.columns[name].channels
        worded = {tables.column_of(c) for c in own if tables.category_of(c)}
        names = [tables.channel(c, tables.BUCKETS[0]) if c in worded else c for c in shape.channels]
        return shape.but(channels=names) if shape.flexible else shape

    def contribute(self, request: protocol.Contribute) -> protocol.Signatures:
        self._adopt(request)
        self._forget()
        schema, found = request.schema_, protocol.Signatures(signatures={}, moments={})
        asked = schema.but(modalities={m: schema.modalities[m] for m in request.modalities})
        course = self._alone(asked, request.plan, ("reach", "means", "spread", "scatter"))
        classes = len(schema.classes)
        for name in {name for name, _ in course.found.get("scatter", ())}:
            counts, means, _, covariance = course.estimates(name, course.found)
            if len(held := np.flatnonzero(counts[:classes])):
                total = int(np.ceil(counts.sum() / course.sides_each))
                own = np.ceil(counts[held]).astype(int).tolist()
                vectors = means[held].astype("f4")
                found.signatures[name] = protocol.Signature(
                    vectors=vectors, classes=held.tolist(), counts=own
                )
                mean = np.average(means, axis=0, weights=counts)
                variance = covariance.diagonal() + np.average(
                    (means - mean) ** 2, axis=0, weights=counts
                )
                found.moments[name] = protocol.Moments(
                    count=total, mean=mean.astype("f4"), variance=variance.astype("f4")
                )
                found.scatters[name] = factors.factor(covariance * total, len(covariance))
        return found

    def refit(self, request: protocol.Refit) -> protocol.Scores:
        self._note(refitted="")
        self._store.save(self._adopt(request.setup))
        self._store.save(
            protocol.Enrol(run=request.run, scales={}, head_starts={}, pooled=request.pooled)
        )
        self._store.after(request, Generation())
        self._note(refitted=request.stamp)
        return protocol.Scores(correct=0)

    def close(self, request: protocol.Close) -> protocol.FinalScores:
        schema = self._setup.schema_
        self._keep(self._best(schema, self._store.load(protocol.Enrol).pooled))
        none = np.zeros((0, len(schema.classes)), bool)
        counts = dict.fromkeys(
            ("correct", "alone_correct", "majority_correct", "rare", "rare_correct"), 0
        )
        return protocol.FinalScores.model_validate(
            counts
            | {
                "confusion": schema.labelling.confusion(none, none),
                "histograms": metrics.histograms(none, none),
                "rho": sum(self._lifetime.in_run().values()),
            }
        )

    def _alone(
        self, schema: protocol.Schema, plan: protocol.Plan, stages: tuple[str, ...]
    ) -> Noisy:
        """The course through these stages, as far as the owner's epsilon lets it go."""
        course = Noisy(schema, plan, self._reading, self._privacy, 1)
        terms = hashlib.sha256(schema.pack()).hexdigest()[:12]
        releases = {s: f"{self._visit.edition}-{terms}-{s}" for s in stages if s in course.stages}
        new = [stage for stage, each in releases.items() if each not in self._lifetime.in_run()]
        if not self._lifetime.allows(sum(map(course.rho, new))):
            return course
        samples = self._unscreened(set(schema.modalities))
        while set(releases) - set(course.found):
            vector = b""
            if release := releases.get(course.stage):
                vector = self._drawn(release, course, lambda: course.summand(samples), 1).noised
            course.take([protocol.Total(vector=vector, sites=1, threshold=1)])
        return course
