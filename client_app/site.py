"""The one Site. The run's terms fix what it answers, and no request can change that.

It can restart between any two messages: all that it must remember is in its store.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Self

from client_app import editions, results, visits
from client_app.allowance import Allowance
from client_app.briefing import agreed_schema, received_totals
from client_app.encoders import SiteEncoders
from client_app.fitting import Fitting
from client_app.home import Home
from client_app.installing import Installing
from client_app.local_data import LocalData
from client_app.profile import profile_of
from client_app.release import CONTRIBUTIONS, TRIALS, Release
from client_app.sent_log import SentLog
from client_app.summands import Summands
from client_app.terms import check_renewal, check_request, check_terms, require_same
from fedsift import protocol
from fedsift.common.records import Array, Weights
from fedsift.common.seeds import generator
from fedsift.errors import UserError
from fedsift.models.encoders import build
from fedsift.models.model import Model
from fedsift.protocol import Reply, Request
from fedsift.storage import records
from fedsift.storage.site import Agreement, Enrolment, Generation, Released
from fedsift.storage.store import Store
from fedsift.values import JOINT, FinalScores, Schema, Terms
from strategies.method import method_of
from strategies.recipe import recipe_of


class Site:
    def __init__(self, home: Home, store: Store, terms: Terms) -> None:
        check_terms(terms, home)
        self._home, self._store, self._terms = home, store, terms
        self._log = SentLog(store.folder / "sent.jsonl", start=visits.latest(store).logged)
        self._method, self._recipe = method_of(terms), recipe_of(terms)
        self._read = self._everything = self.data = LocalData(home, terms)
        """The samples as read, as the site's own model has them, and as it tells of them."""
        self._remember: Callable[[], None] = lambda: None
        if not terms.noised and (terms.standing or not home.simulated_sites):
            self._choose_edition()
        self.allowance = Allowance(self.data, terms, store)
        self._release = Release(home.policy, terms, self.data, self._log, self.allowance)
        self.summands = Summands(
            home, store, self.data, self._release, self._method, self._trials, self._scores
        )
        labelled, unlabelled = self._read.samples.fingerprints
        self._agreement = Agreement(terms=terms, labelled=labelled, unlabelled=unlabelled)
        self._closed: tuple[Model, FinalScores] | None = None

    @classmethod
    def agreeing_to(cls, terms: Terms, home: Home, run: str) -> Self:
        """The site at the start of a connection or a visit. It keeps the terms in its store."""
        store = Store(home.store, run)
        earlier = store.find(Agreement)
        if earlier:
            check_renewal(earlier.terms, terms)
        site = cls(home, store, terms)
        if terms.standing:
            site._begin_visit()
        else:
            site._read.inspect()
            if earlier:
                site._check_unchanged(earlier)
        site._remember()
        store.save(site._agreement)
        if not earlier:
            store.prune()
        return site

    @classmethod
    def from_store(cls, home: Home, run: str) -> Self:
        """The site in the middle of a run. Raises NoStoreError if it has agreed to no terms."""
        store = Store(home.store, run)
        agreement = store.load(Agreement)
        site = cls(home, store, agreement.terms)
        site._check_unchanged(agreement)
        return site

    def is_current(self, home: Home) -> bool:
        """Whether its owner's policy and its store still are what it was made from."""
        return home.policy == self._home.policy and self._store.find(Agreement) == self._agreement

    def answer(self, request: Request, received: int) -> bytes:
        """The reply as it leaves the site. `received` is the request's size."""
        check_terms(self._terms, self._home)  # the owner may have taken an approval back
        check_request(request, self._terms)
        self._closed = None
        reply, packed = self._release.send(request, received, self._reply_to(request))
        if self._home.tells_owner:
            results.say_sent(reply, len(packed), self._terms)
        if self._closed:  # only now does the log have the last reply
            common = self._store.load(Enrolment).schema_
            results.save(
                self._home,
                self._store,
                self._own,
                self._log,
                common,
                *self._closed,
                held_back=len(self._read.samples) - len(self.data.samples),
            )
        return packed

    def _reply_to(self, request: Request) -> Reply:
        match request:
            case protocol.Describe():
                return self._describe(request)
            case protocol.Compute():
                return self._compute(request)
            case protocol.SecureStep():
                return self.summands.answer(request)
            case protocol.Draft():
                return self._draft(request)
            case protocol.Sign():
                return self._sign(request)
            case protocol.Enrol():
                return self._enrol(request)
            case protocol.Offer():
                return self._offer(request)
            case protocol.Collect():
                return self._collect(request)
        assert isinstance(request, protocol.Close)
        return self._close(request)

    # ---- Before the model ----

    def _describe(self, request: protocol.Describe) -> protocol.Description:
        visit = visits.latest(self._store)  # blank, unless the federation is a standing one
        is_known = visit.edition and visit.edition == request.edition
        profile = None
        if not is_known:
            profile = profile_of(
                self._home, self.data, self._method, self.summands, request.founding
            )
        return protocol.Description(
            profile=profile,
            spent=self._log.spent(),
            edition=visit.edition,
            enrolled=visit.enrolled,
            closed=visit.closed,
            erasures=visits.keep_erasures(self._store, request.erasures),
        )

    def _compute(self, request: protocol.Compute) -> protocol.Summand:
        schema = self._schema(request)
        totals = self.summands.totals(schema, received_totals(request, self._store, self._terms))
        if request.stage != len(totals) or totals.next is None:
            raise UserError("The coordinator asks for a sum out of turn.")
        vector = self.summands.summand(totals, request.inbox)
        return protocol.Summand(vector=vector, statistic=totals.next.name)

    def _draft(self, request: protocol.Draft) -> protocol.Initial:
        schema, training = self._schema(request), self._terms.training
        weights: dict[str, list[Weights]] = {part: [] for part in request.parts}
        for name in [JOINT] if training.joint else request.parts:
            for candidate in range(training.candidates):
                rng = generator(self.data.reading.seed, "initial", name, candidate)
                for part, arrays in build(training, schema, name).initial(rng).items():
                    weights[part].append(self._recipe.shared_layers(arrays))
        sizes = {
            part: len(protocol.Initial(weights={part: weights[part]}, sizes={}).pack())
            for part in weights
        }
        fits = sum(sizes.values()) <= request.room
        return protocol.Initial(weights=weights if fits else {}, sizes=sizes)

    def _sign(self, request: protocol.Sign) -> protocol.Signatures:
        schema, data = self._schema(request), self.data
        if self._terms.noised:
            asked = schema.but(
                modalities={name: schema.modalities[name] for name in request.modalities}
            )
            contributions = self._method.noised_contributions(asked, self.summands.noised_alone)
        else:
            inputs = data.inputs_to_summarise(data.described, request.modalities, schema)
            numbers = self.allowance.room(CONTRIBUTIONS)
            contributions = self._method.contribute(inputs, request.room, numbers)
        return protocol.Signatures(contributions=contributions)

    # ---- The model ----

    def _enrol(self, request: protocol.Enrol) -> protocol.Scores:
        enrolment = Enrolment(
            schema_=self._schema(request),
            received=received_totals(request, self._store, self._terms),
            counted=request.counted,
            scales=request.scales,
            priors=request.priors,
        )
        if earlier := self._store.find(Enrolment):
            require_same(earlier, earlier.but(scales=request.scales), "scales")
        self._note_visit(enrolled="")
        self._store.save(enrolment)
        for outdated in ("_told", "_own"):
            vars(self).pop(outdated, None)

        encoders = self._encoders(request, Generation())
        model = encoders.personal().finished()
        # A visitor that holds rows back has its close at once.
        if self.data is self._everything and not self._terms.validated:
            self._store.save_unfinished(model)
        self._store.save_generation(request.base + 1, encoders.generation(), request.committed)
        self._note_visit(enrolled=request.stamp)
        if self._terms.is_summed:
            return protocol.Scores()
        return protocol.Scores(correct=self._told.scorer.correct(model), trials=self._trials())

    def _offer(self, request: protocol.Offer) -> protocol.Bids:
        plan = self._terms.plan
        collect_follows = plan.upload == "on-collect"
        encoders = self._encoders(request, self._store.generation(request.base))
        fit = encoders.personal()
        correct, trials = (
            self._told.scorer.correct(fit.model()),
            self._told.learner.round_trials(fit),
        )
        if plan.train == "before-bid":
            for encoder in encoders.used:
                encoders.train(encoder)
            if collect_follows:
                fit = encoders.trained()
        bids, uploads = encoders.bids(fit), encoders.uploads(request.upload)
        generation = encoders.generation(collect_follows)
        self._store.save_generation(request.base + 1, generation, request.committed)
        return protocol.Bids(correct=correct, trials=trials, bids=bids, **dict(uploads))

    def _collect(self, request: protocol.Collect) -> protocol.Uploads:
        encoders = self._encoders(request, self._store.generation(request.base))
        if self._terms.plan.train == "on-collect":
            for encoder in encoders.used:
                if set(encoder.parts) & set(request.upload):
                    encoders.train(encoder)
        uploads = encoders.uploads(request.upload)
        self._store.save_generation(request.base + 1, encoders.generation(), request.committed)
        return uploads

    def _close(self, request: protocol.Close) -> protocol.Closed:
        generation = self._store.generation(request.base)
        model = self._encoders(request, generation).personal().finished()
        scores = own_scores = self._told.scorer.final_scores(model)
        if self._own is not self._told:
            self._own.learner.hyperparameters = request.hyperparameters
            model = self._own.learner.fit({}).finished()
            own_scores = self._own.scorer.final_scores(model)
        model.origin.effects = self._told.effects
        installing = Installing(self._home, self._store, self._terms, self._everything.samples)
        if installing.is_erasing and installing.objection(model):
            model, own_scores = self._alone() or (model, own_scores)
        if self._terms.validated or installing.offer(model):
            self._closed = model, own_scores
        self._store.prune()
        if self._terms.standing:
            self._note_visit(closed=request.stamp, model=visits.model_hash(self._store))
        return protocol.Closed(scores=scores, rho=self.summands.spent())

    def _alone(self) -> tuple[Model, FinalScores] | None:
        """The model of the site's own samples, with nothing of the others' but their scales."""
        enrolment = Enrolment(schema_=self._store.load(Enrolment).schema_)
        try:
            alone = Fitting(self._home.name, self._own.data, self._method, enrolment, self.summands)
            model = alone.learner.fit({}).finished()
        except UserError:
            return None
        return model, alone.scorer.final_scores(model)

    def _encoders(self, step: protocol.Step, generation: Generation) -> SiteEncoders:
        self._told.learner.hyperparameters = step.hyperparameters
        return SiteEncoders(self._recipe, self._told.learner, generation, step)

    def _trials(self) -> Array | None:
        """They are of the site's whole model, so a site that withholds a modality has none."""
        if not self.data.shares_everything:
            return None
        return self._told.learner.enrolment_trials(self.allowance.whole_site_room(TRIALS))

    def _scores(self, hyperparameters: dict[str, float]) -> FinalScores:
        self._told.learner.hyperparameters = hyperparameters
        scores = self._told.scorer.final_scores(self._told.learner.fit({}).model())
        return self._release.scores(scores)

    @cached_property
    def _told(self) -> Fitting:
        """The model whose trials and scores leave."""
        enrolment = self._store.load(Enrolment)
        return Fitting(self._home.name, self.data, self._method, enrolment, self.summands)

    @cached_property
    def _own(self) -> Fitting:
        """The model that the site keeps. A visitor's has the rows that it holds back too."""
        if self.data is self._everything:
            return self._told
        enrolment = self._store.load(Enrolment)
        data = self._everything.within(enrolment.schema_)
        return Fitting(self._home.name, data, self._method, enrolment, self.summands)

    # ---- What stays fixed ----

    def _schema(self, request: protocol.Setup) -> Schema:
        return agreed_schema(request, self._store, self._terms, self._home, self.data)

    def _check_unchanged(self, agreed: Agreement) -> None:
        now = self._agreement
        if agreed.labelled != now.labelled or agreed.unlabelled not in (None, now.unlabelled):
            raise UserError(
                f"The data of site '{self._home.name}' has changed since the run began."
                " Put it back, or start a new run."
            )

    def _choose_edition(self) -> None:
        samples, reading, store = self._read.samples, self._read.reading, self._store
        if self._terms.standing:
            edition = editions.edition_of(samples, reading, store.find(Released))
            self._everything = self._read.of(edition.samples)
            save = partial(store.save, edition.released)
        else:
            memory = editions.memory_of_runs(samples, reading, store)
            edition = editions.edition_of_run(samples, reading, memory)
            self._everything = self._read.of(edition.told)
            save = partial(records.save, memory, edition.released)
        self.data = self._everything.of(edition.told)
        if edition.is_new:
            self._remember = save

    def _begin_visit(self) -> None:
        policy, store = self._home.policy, self._store
        local = visits.state_of(self._read, policy)
        if local != visits.latest(store).local:
            self._read.inspect()
        state = visits.state_of(self.data, policy)
        if self._terms.noised:
            samples = self.data.samples
            state = visits.hashed(
                [editions.noised_stamp(samples, store), [*samples.columns]], policy
            )
        self._log.start = self._log.end()
        visits.begin(store, state, local, self.summands.affords_edition(), self._log.start)

    def _note_visit(self, **changes: object) -> None:
        if self._terms.standing:
            visits.note(self._store, **changes)
