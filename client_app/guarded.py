"""A site in a run with a secure sum or with noise. Only its layout and its summands leave."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from client_app.lifetime import Lifetime
from client_app.party import same
from client_app.peering import Peering
from client_app.scoring import Scorer
from client_app.site import Site
from client_app.store import NoStoreError, Terms
from fedsift import protocol
from fedsift.common import files
from fedsift.common.records import Array, Record
from fedsift.common.seeds import generator
from fedsift.config.policy import budget_of
from fedsift.config.settings import listed
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.models import embedders
from fedsift.models.encoders import encoders
from fedsift.models.inputs import Inputs
from fedsift.privacy import accounting, noise
from fedsift.privacy.identity import Identity
from fedsift.privacy.vectors import Arrays
from fedsift.schema import frame, tables
from strategies.sift.learner import SiftLearner
from strategies.sift.summed.choosing import better
from strategies.sift.summed.course import Course, Outcome
from strategies.sift.summed.exact import Exact
from strategies.sift.summed.noisy import Noisy
from strategies.sift.summed.summary import Scorecard
from strategies.site.learner import Fit


class Told(Record):
    sites: int
    totals: list[protocol.Total]


class Drawn(Record):
    """A vector with and without its noise. It is kept, since noise is drawn for it only once."""

    plain: bytes
    noised: bytes


class Guarded(Site):
    ANSWERS: ClassVar[tuple[type[protocol.Request], ...]] = (protocol.Describe, *protocol.SUMMING)
    _course: Course | None = None
    _fitted: tuple[object, Fit] | None = None

    # ---- The layout ----

    def _description(self, request: protocol.Describe) -> protocol.Description:
        samples, privacy, policy = self._samples, self._privacy, self._home.policy
        if privacy.epsilon:
            noise.require_sampler()
            whole = accounting.rho_of(privacy.epsilon, privacy.delta)
            shapes = {name: self._layout(name) for name in samples.columns}
            left = self._lifetime.allows(whole - sum(self._lifetime.in_run().values()))
            able = left and self._labelled
            named = samples.classes if self._home.peers else []
        else:
            shapes, able, named = self._shapes(), bool(len(samples.train_rows)), samples.classes
        return protocol.Description(
            version=protocol.VERSION,
            name=self._home.name,
            peers=self._home.peers,
            n_train=0,
            n_test=0,
            classes=privacy.classes or named,
            multi_label=samples.multi_label,
            modalities=shapes,
            moments={},
            private=sorted(self._release.private),
            budget=budget_of(policy),
            spent=self._store.log.spent(),
            contributes=able,
            fewest_sites=policy.min_sites,
            grouped=samples.groups is not None and bool(privacy.epsilon),
        )

    def _layout(self, name: str) -> protocol.Shape:
        """With no category, no kind of column, and no length that the samples' own decide."""
        shape = embedders.describe(self._samples.columns[name], self._reading).but(probed=True)
        if shape.flexible:
            columns = sorted(tables.by_column(shape.channels))
            return shape.but(channels=columns, width=len(columns))
        return shape.but(length=self._reading.window) if shape.ragged else shape

    def _consented(self, setup: protocol.Sign) -> protocol.Sign:
        """What a sum's sensitivity rests on is checked, and by nothing that one sample decides."""
        schema, listed = setup.schema_, self._privacy.classes
        named = schema.classes == listed or (not listed and self._home.peers)
        distinct = all(len({*s.channels}) == len(s.channels) for s in schema.modalities.values())
        several = schema.multi_label or not self._samples.multi_label
        if self._privacy.epsilon and not (named and distinct and several):
            raise UserError("The coordinator's classes or columns are not those of the study.")
        return super()._consented(setup)

    # ---- The sums ----

    def advertise(self, request: protocol.Advertise) -> protocol.Advert:
        held = self._samples.columns if self._privacy.epsilon else self._release.training.summarised
        return self._peering(request).advertise(request, sorted(set(held) - self._release.private))

    def share(self, request: protocol.Share) -> protocol.Shares:
        return self._peering(request).share(request)

    def add(self, request: protocol.Add) -> protocol.Summand:
        course = self._briefed(request)
        if request.stage != len(course.totals) or request.stage >= len(course.stages):
            raise UserError("The coordinator asks for a sum out of turn.")
        form = course.format(course.stage)

        def vector(modalities: set[str], sharers: int) -> Array:
            def arrays() -> Arrays:
                return self.summand(course, modalities, request.counted)

            return form.unpack(self._drawn(course.stage, course, arrays, sharers).noised)

        if not self._privacy.secure_sum:
            return protocol.Summand(vector=form.pack(vector(set(self._samples.columns), 1)))
        told = Told(sites=request.sites, totals=course.totals)
        terms = self._store.load(Terms).reading, self._setup, self._privacy, told
        basis = hashlib.sha256(b"".join(each.pack() for each in terms)).digest()
        return self._peering(request).add(request.inbox, basis, form, vector)

    def confirm(self, request: protocol.Confirm) -> protocol.Confirmation:
        return self._peering(request).confirm(request)

    def unmask(self, request: protocol.Unmask) -> protocol.Reveal:
        return self._peering(request).unmask(request)

    def conclude(self, request: protocol.Conclude) -> protocol.Ready:
        self._keep(self._fit_to(self._briefed(request), request.counted))
        return protocol.Ready()

    def summand(self, course: Course, modalities: set[str], counted: list[int]) -> Arrays:
        if isinstance(course, Noisy):
            if course.stage == "scores":
                return self._judge(course.schema).shared_hits(course.results, self._release.private)
            return course.summand(self._unscreened(modalities))
        assert isinstance(course, Exact)
        training = self._release.training
        if course.stage in ("trials", "scores"):
            fit, whole = self._fit_to(course, counted), self._release.shares_everything()
            if course.stage == "trials":
                return course.results(
                    Outcome(fit.learner.rehearse() if whole else None, None, 0), True
                )
            scores = self._judge(fit.learner.inputs.schema).final_scores(fit.model())
            outcome = Outcome(None, scores, len(self._samples.test_rows))
            return course.results(outcome, bool(len(training.samples)))
        rows = {name: each for name, each in training.summarised.items() if name in modalities}
        if course.stage in ("sizes", "scales"):
            return course.summand(training.samples, rows, None)
        schema = self._at_site(course.schema)
        samples = training.stirred(schema)
        return course.summand(samples, rows, course.inputs(samples, schema))

    def _unscreened(self, modalities: set[str]) -> Samples:
        training = self._samples.take(self._samples.train_rows, keep_empty=True)
        offered = modalities - self._release.private
        return replace(
            training, columns={m: c for m, c in training.columns.items() if m in offered}
        )

    def _drawn(
        self, release: str, course: Course, arrays: Callable[[], Arrays], sharers: int
    ) -> Drawn:
        """The next stage's vector, with a share of the noise that so many sites make up in full."""
        stage, form = course.stage, course.format(course.stage)
        if not (drawn := self._store.find(Drawn, f"drawn-{release}")):
            if release in self._lifetime.in_run():
                raise UserError(
                    "This site has lost noise that it sent, and must not draw it again."
                )
            plain = noised = form.encode(arrays())
            if isinstance(course, Noisy):
                sigma = course.sigma(stage) / sharers**0.5
                noised = plain + noise.discrete_gaussian(form.length, sigma).view("u8")
            drawn = Drawn(plain=form.pack(plain), noised=form.pack(noised))
            self._store.save(drawn, f"drawn-{release}")
        if isinstance(course, Noisy):
            self._lifetime.charge(release, course.rho(stage))
        return drawn

    def _briefed(self, request: protocol.Briefing) -> Course:
        """The course, with the totals so far. Those that the site has are never replaced."""
        self.agree(request)
        told = self._store.find(Told) or Told(sites=request.sites, totals=[])
        if request.first > len(told.totals):
            raise NoStoreError
        totals = told.totals[: request.first] + request.totals
        both = min(len(totals), len(told.totals))
        same(
            told.but(totals=told.totals[:both]),
            Told(sites=request.sites, totals=totals[:both]),
            "totals",
        )
        if len(totals) > both or not self._store.has(Told):
            self._store.save(told.but(totals=totals))
        if not self._course or len(self._course.totals) > len(totals):
            kind, setup = Noisy if self._privacy.epsilon else Exact, self._setup
            self._course = kind(setup.schema_, setup.plan, self._reading, self._privacy, told.sites)
        self._course.take(totals[len(self._course.totals) :])
        return self._course

    def _peering(self, request: protocol.Stage) -> Peering:
        home = self._home
        if not self._privacy.secure_sum:
            raise UserError("The coordinator asks for a step of a secure sum in a run without one.")
        if home.policy.peers and not home.keys:
            raise UserError("`peers` needs the site's key, which only `fedsift join` has.")
        identity = Identity(home.keys, listed(home.policy.peers.lower())) if home.keys else None
        return Peering(
            self._store, request.run, request.stage, home.name, home.policy.min_sites, identity
        )

    # ---- The model ----

    def _fit_to(self, course: Course, counted: list[int]) -> Fit:
        if not self._fitted or self._fitted[0] != counted[: course.stages.index("scatter") + 1]:
            stages = (course.stages[at] for at in counted if at < len(course.totals))
            drawn = {stage: self._store.find(Drawn, f"drawn-{stage}") for stage in stages}
            others = course.without({stage: each.plain for stage, each in drawn.items() if each})
            fit = self._best(course.schema, course.pooled(others))
            self._fitted = counted[: course.stages.index("scatter") + 1], fit
        fit = self._fitted[1]
        fit.learner.advice = course.advice()
        return Fit(fit.learner, fit.used, fit.weights, 0)

    def _best(self, common: protocol.Schema, pooled: dict[str, protocol.Pooled]) -> Fit:
        """Under noise, a modality of which the sums say nothing keeps the site's own frame."""
        pooled = {name: each for name, each in pooled.items() if name in self._samples.columns}
        if not self._privacy.epsilon:
            return self._fit(common, pooled)
        joined = self._fit(self._own_but(common, set(pooled)), pooled)
        return (
            better(joined, lambda: self._fit(self._own_but(common, set()), {}))
            if pooled
            else joined
        )

    def _own_but(self, common: protocol.Schema, shared: set[str]) -> protocol.Schema:
        columns = self._samples.columns
        own = {m: embedders.describe(columns[m], self._reading) for m in set(columns) - shared}
        return common.but(
            modalities=common.modalities
            | {m: s.but(frame_width=frame.width(s)) for m, s in own.items()},
            moments={name: each for name, each in common.moments.items() if name not in own},
        )

    def _fit(self, common: protocol.Schema, pooled: dict[str, protocol.Pooled]) -> Fit:
        release, plan, schema = self._release, self._setup.plan, self._at_site(common)
        inputs = Inputs(release.training.samples, schema, self._reading, {})
        learner = SiftLearner(
            self._home.name, inputs, inputs.of(release.unlabelled.samples), plan, pooled
        )
        heads = encoders(plan, schema, self._samples.columns, 0)
        return Fit(learner, heads, {h.name: h.initial(generator(0))[h.name] for h in heads}, 0)

    def _keep(self, fit: Fit) -> None:
        (model := fit.finished()).save(self._store.model(final=True))
        self._store.prune()
        scores = self._judge(model.schema_).final_scores(model)
        self._closed = model, scores
        if self._home.peers:
            samples = self._samples
            rows = {
                "train": samples.train_rows,
                "test": samples.test_rows,
                "unlabelled": samples.unlabelled_rows,
            }
            counts = {f"n_{kind}": len(each) for kind, each in rows.items()}
            files.save(self._home.store / "scorecard", Scorecard(counts=counts, scores=scores))

    def _judge(self, schema: protocol.Schema) -> Scorer:
        return Scorer(
            self._samples, Inputs(self._release.training.samples, schema, self._reading, {})
        )

    @cached_property
    def _privacy(self) -> protocol.Privacy:
        privacy = self._store.load(Terms).privacy
        assert privacy
        return privacy

    @cached_property
    def _lifetime(self) -> Lifetime:
        return Lifetime(self._home.store, self._home.policy, self._store.run)
