"""A site's answer to each request, by the plan's recipe."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from client_app import consent, results
from client_app.holdings import Holdings
from client_app.party import Party, same
from client_app.release import Release
from client_app.scoring import Scorer
from client_app.store import Generation, Terms
from fedsift import protocol
from fedsift.common.records import Array, Weights
from fedsift.common.seeds import generator
from fedsift.common.words import some
from fedsift.config.policy import budget_of
from fedsift.data import checks
from fedsift.data.samples import Samples
from fedsift.models import embedders
from fedsift.models.encoders import build
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.schema import frame
from strategies.recipe import Recipe, recipe_of
from strategies.site import summaries
from strategies.site.learner import Learner


class Site(Party):
    previewed = False
    """Its replies are only shown, so it does not say that it sent them."""
    _closed: tuple[Model, protocol.FinalScores] | None = None

    def answer(self, request: protocol.Request, received: int) -> bytes:
        """The reply as it may leave the site. `received` is the request's size."""
        study = self._check(request)
        reply: protocol.Reply = getattr(self, type(request).__name__.lower())(request)
        plan = self._setup.plan if isinstance(request, protocol.Step) else None
        packed = self._release.send(request, received, reply, plan, bool(study.privacy))
        if not (self._home.peers or self.previewed):
            results.say_sent(reply, len(packed), study.privacy)
        if self._closed:
            (model, scores), self._closed = self._closed, None
            about = self._about(model) | (
                {"privacy": self._spent(study.privacy)} if study.privacy else {}
            )
            results.save(self._home, model, self._samples, scores, about)
        return packed

    def _about(self, model: Model) -> dict[str, Any]:
        """For the site's own report."""
        up, down = self._store.log.spent()
        common, own = self._setup.schema_.moments, model.schema_.moments
        odd = (m for m in own if m in common and not np.array_equal(own[m].mean, common[m].mean))
        notes = [
            f"{name!r} has values far from all others in {some(channels)}; they count as missing"
            for name, channels in self._release.wild().items()
        ] + [
            f"{name!r} is scaled by this site's own mean and spread; check its units"
            for name in odd
            if not self._store.load(Terms).privacy
        ]
        return {
            "bytes_up": up,
            "bytes_down": down,
            "notes": [*notes, *filter(None, [self.unlisted])],
        }

    def _spent(self, privacy: protocol.Privacy) -> dict[str, Any]:
        unit = "sample" if self._samples.groups is None else "group"
        return privacy.model_dump(exclude={"classes"}) | {"unit": unit}

    # ---- Joining ----

    def describe(self, request: protocol.Describe) -> protocol.Description:
        self._inspect(whole := self._read(request), self._permitted(request.reading))
        samples = self._listed(whole, request.privacy)
        if fresh := not self._store.has(Terms):
            self._store.save(Terms.of(consent.study_of(request), samples.fingerprints))
            self._store.prune()
        self._samples = self._unchanged(samples)
        if not fresh:  # a resumed run may have more rounds
            self._store.save(self._store.load(Terms).but(study=consent.study_of(request)))
        return self._description(request)

    def _inspect(self, samples: Samples, reading: protocol.Reading) -> None:
        checks.refuse(self._home.inspect(samples, reading))
        self._home.policy.check_private(samples.columns)

    def _shapes(self) -> dict[str, protocol.Shape]:
        whole = self._samples.columns
        return {
            name: embedders.describe(c if c.kind == "table" else whole[name], self._reading)
            for name, c in self._release.nameable().items()
        }

    def _description(self, request: protocol.Describe) -> protocol.Description:
        samples, reading, described = self._samples, self._reading, self._release.described
        wide, rest = (described.summarised, described.unsummarised) if request.sums else ({}, {})
        return protocol.Description(
            version=protocol.VERSION,
            name=self._home.name,
            peers=self._home.peers,
            n_train=len(samples.train_rows),
            n_unlabelled=len(samples.unlabelled_rows),
            n_test=len(samples.test_rows),
            classes=samples.classes,
            n_classes=len(self._release.training.samples.classes),
            multi_label=samples.multi_label,
            modalities=self._shapes(),
            moments=summaries.channel_moments(described.samples, described.summarised | rest),
            wide=summaries.wide_moments(described.samples, wide, reading),
            wild=self._release.wild(),
            private=sorted(self._release.private),
            budget=budget_of(self._home.policy),
            spent=self._store.log.spent(),
        )

    def draft(self, request: protocol.Draft) -> protocol.Initial:
        self.agree(request)
        plan, schema = request.plan, request.schema_
        weights: dict[str, list[Weights]] = {part: [] for part in request.parts}
        for name in [protocol.JOINT] if plan.joint else request.parts:
            for candidate in range(plan.candidates):
                rng = generator(self._reading.seed, "initial", name, candidate)
                for part, arrays in build(plan, schema, name).initial(rng).items():
                    weights[part].append(self._recipe.shared_layers(arrays))
        sizes = {
            p: len(protocol.Initial(weights={p: w}, sizes={}).pack()) for p, w in weights.items()
        }
        fits = sum(sizes.values()) <= request.most
        return protocol.Initial(weights=weights if fits else {}, sizes=sizes)

    def sign(self, request: protocol.Sign) -> protocol.Signatures:
        self.agree(request)
        return self._signatures(request, self._release.described.summarised)

    def _signatures(self, request: protocol.Sign, rows: dict[str, Array]) -> protocol.Signatures:
        described = self._release.described
        curved = request.plan.signature == "sums"
        samples = described.stirred(self._schema) if curved else described.samples
        inputs = Inputs(samples, self._schema, self._reading, {})
        if described is self._release.unlabelled:
            return summaries.whereabouts(inputs, rows, request.plan)
        return self._recipe.sign(inputs, rows, request.room)

    def enrol(self, request: protocol.Enrol) -> protocol.Scores:
        if earlier := self._store.find(protocol.Enrol):
            same(earlier, earlier.but(scales=request.scales), "scales")
        self._store.save(request.but(deliveries=[], parcels=[]))
        vars(self).pop("_learner", None)  # an enrolment that was undone may have had another group
        holdings = Holdings(self._recipe, self._learner, Generation(), request)
        model = holdings.personal().finished()
        model.save(self._store.model(final=False))
        self._store.after(request, holdings.generation())
        return protocol.Scores(correct=self._scorer.correct(model), trials=self._learner.rehearse())

    # ---- Rounds ----

    def offer(self, request: protocol.Offer) -> protocol.Bids:
        plan, holdings = self._setup.plan, self._holdings(request)
        fit = holdings.personal()
        correct, trials = self._scorer.correct(fit.model()), self._learner.validate(fit)
        if plan.train == "before-bid":
            for encoder in holdings.used:
                holdings.train(encoder)
            fit = holdings.trained() if plan.upload == "on-collect" else fit
        bids, uploads = holdings.bids(fit), holdings.uploads(request.upload)
        self._store.after(request, holdings.generation(plan.upload == "on-collect"))
        return protocol.Bids(correct=correct, trials=trials, bids=bids, **dict(uploads))

    def collect(self, request: protocol.Collect) -> protocol.Uploads:
        holdings = self._holdings(request)
        for encoder in holdings.used:
            if self._setup.plan.train == "on-collect" and set(encoder.parts) & set(request.upload):
                holdings.train(encoder)
        uploads = holdings.uploads(request.upload)
        self._store.after(request, holdings.generation())
        return uploads

    def close(self, request: protocol.Close) -> protocol.FinalScores:
        model = self._holdings(request).personal().finished()
        model.save(self._store.model(final=True))
        self._store.prune()
        self._closed = model, self._scorer.final_scores(model)
        return self._closed[1]

    def _holdings(self, step: protocol.Step) -> Holdings:
        generation = self._store.before(step)
        return Holdings(self._recipe, self._learner, generation, step)

    # ---- What follows from the terms ----

    @cached_property
    def _release(self) -> Release:
        fewest = self._reading.min_class_size
        return Release(self._home.policy, self._samples, fewest, self._store.log)

    @cached_property
    def _schema(self) -> protocol.Schema:
        return self._at_site(self._setup.schema_)

    def _at_site(self, schema: protocol.Schema) -> protocol.Schema:
        """The run's, with the site's own scales where it has other units or the frame has none."""
        samples = self._release.described.samples
        columns = {m: c.aligned(schema.modalities[m]) for m, c in samples.columns.items()}
        rows = {m: c.present.nonzero()[0] for m, c in columns.items()}
        rows |= self._release.described.summarised
        own = summaries.channel_moments(replace(samples, columns=columns), rows)
        partial = len(self._release.training.samples.classes) < len(schema.classes)
        own = {name: each.but(partial=partial) for name, each in own.items()}
        unscaled = set(own) if self._setup.plan.signature == "sums" else self._release.private
        shapes = {m: schema.modalities[m].but(unit=c.unit) for m, c in samples.columns.items()}
        return schema.but(
            modalities=schema.modalities | shapes,
            moments=frame.at_site(schema.moments, own, unscaled),
        )

    @cached_property
    def _recipe(self) -> Recipe:
        return recipe_of(self._setup.plan)

    @cached_property
    def _learner(self) -> Learner:
        enrolment, readable = (
            self._store.load(protocol.Enrol),
            self._release.readable(self._setup.plan),
        )
        training, unlabelled = (
            replace(each.samples, columns={name: each.samples.columns[name] for name in readable})
            for each in (self._release.training, self._release.unlabelled)
        )
        inputs = Inputs(training, self._schema, self._reading, enrolment.scales)
        return self._recipe.learner(self._home.name, inputs, inputs.of(unlabelled), enrolment)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._samples, self._learner.inputs)
