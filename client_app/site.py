"""A site's answer to each request: it keeps the run's terms, and asks the plan's recipe."""

import logging
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from client_app import consent, results
from client_app.holdings import Holdings
from client_app.home import Home
from client_app.release import Release
from client_app.scoring import Scorer
from client_app.store import Generation, NoStoreError, Store, Terms
from fedsift import frame, protocol
from fedsift.data import checks
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.models import embedders
from fedsift.models.encoders import build
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.policy import budget_of
from fedsift.records import Array, Record, Weights
from fedsift.references import is_reference
from fedsift.report.words import some
from fedsift.seeds import generator
from strategies.recipe import Recipe, is_installed, recipe_of
from strategies.site import summaries
from strategies.site.learner import Learner

log = logging.getLogger("fedsift")


class Site:
    ANSWERS: ClassVar[tuple[type[protocol.Request], ...]] = protocol.ROUNDS
    previewed = False
    """Its replies are only shown, so it does not say that it sent them."""
    unlisted = ""
    """What its owner should know, if the study's classes leave samples out."""
    _closed: tuple[Model, protocol.FinalScores] | None = None

    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store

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

    def _check(self, request: protocol.Request) -> protocol.Describe | Terms:
        """Of every request, since the owner may have changed their mind in the middle of a run."""
        policy, described = self._home.policy, isinstance(request, protocol.Describe)
        terms = request if isinstance(request, protocol.Describe) else self._store.load(Terms)
        if type(request) not in self.ANSWERS:
            raise UserError("The coordinator asks for something that this run's terms rule out.")
        policy.check_privacy(terms.privacy)
        if terms.privacy and terms.privacy.epsilon and not _is_stable(terms.reading):
            raise UserError(
                "The coordinator asks to read the data in a way that noise cannot cover."
            )
        if policy.hold:
            if not (study := terms if isinstance(terms, protocol.Describe) else terms.study):
                raise NoStoreError
            consent.check(self._home.store, study)
            if not described:
                _as_approved(study, request)
        return terms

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

    def _read(self, request: protocol.Describe) -> Samples:
        if request.version != protocol.VERSION:
            raise UserError(
                f"The coordinator speaks protocol {request.version} and this site"
                f" {protocol.VERSION}. Install one version of fedsift everywhere."
            )
        if terms := self._store.find(Terms):
            same(terms.reading, request.reading, "way of reading the data")
            same(terms, terms.but(privacy=request.privacy), "privacy")
        return self._home.read(self._permitted(request.reading))

    def _listed(self, samples: Samples, privacy: protocol.Privacy | None) -> Samples:
        """Without the classes that the study does not list. To refuse would give them away."""
        self._labelled, wanted = bool(len(samples.train_rows)), privacy.classes if privacy else []
        if not wanted or not (others := set(samples.classes) - set(wanted)):
            return samples
        rows = [row for row, labels in enumerate(samples.labels) if others.isdisjoint(labels)]
        names, count = some(sorted(others)), len(samples) - len(rows)
        self.unlisted = f"the study lists no class {names}, so {count} samples are left out"
        lacking = sorted(set(wanted) - set(samples.classes))
        for own in sorted(others) if self._home.peers else ():
            if near := get_close_matches(own, lacking, 1):
                raise UserError(f"Setting 'classes' has '{near[0]}'. Did you mean '{own}'?")
        log.warning("Note: %s.", self.unlisted)
        return samples.take(rows, keep_empty=True)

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

    # ---- The run's terms: fixed by the first request that names them, and kept in the store ----

    def agree(self, request: protocol.Setup) -> None:
        terms = protocol.Sign(run=request.run, schema_=request.schema_, plan=request.plan)
        if self._store.has(protocol.Sign):
            same(self._setup, terms, "plan or schema")
        else:
            self._store.save(self._consented(terms))

    @cached_property
    def _reading(self) -> protocol.Reading:
        return self._permitted(self._store.load(Terms).reading)

    @cached_property
    def _setup(self) -> protocol.Sign:
        return self._consented(self._store.load(protocol.Sign))

    @cached_property
    def _samples(self) -> Samples:
        privacy = self._store.load(Terms).privacy
        return self._unchanged(self._listed(self._home.read(self._reading), privacy))

    def _permitted(self, reading: protocol.Reading) -> protocol.Reading:
        for name in filter(is_reference, reading.embedders.values()):
            self._home.policy.check_code(name)
        return self._home.policy.applied_to(reading)

    def _consented(self, setup: protocol.Sign) -> protocol.Sign:
        if is_reference(setup.plan.encoder):
            self._home.policy.check_code(setup.plan.encoder)
        if not is_installed(setup.plan.recipe):
            self._home.policy.check_code(setup.plan.recipe)
        return setup

    def _unchanged(self, samples: Samples) -> Samples:
        terms, (labelled, others) = self._store.load(Terms), samples.fingerprints
        if terms.fingerprint != labelled or terms.unlabelled not in (None, others):
            raise UserError(
                f"The data of site '{self._home.name}' has changed since the run began."
                " Put it back, or start a new run."
            )
        return samples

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


def same(agreed: Record, asked: Record, what: str) -> None:
    if agreed.pack() != asked.pack():
        raise UserError(f"The coordinator has changed the run's {what}. Start a new run.")


def _is_stable(reading: protocol.Reading) -> bool:
    return reading.stable and reading.precision == "float32" and not reading.legacy


def _as_approved(study: protocol.Describe, request: protocol.Request) -> None:
    setup = request.setup if isinstance(request, protocol.Refit) else request
    if isinstance(setup, protocol.Setup):
        same(study, study.but(plan=setup.plan), "plan")
    if (
        isinstance(request, protocol.Offer | protocol.Collect)
        and not 0 < request.round <= study.rounds
    ):
        raise UserError("The coordinator asks for more rounds than the owner has approved.")
