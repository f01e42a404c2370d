"""The one Site. The run's terms fix what it answers, and no request can change that.

It can restart between any two messages: all that it must remember is in its store.
"""

from functools import cached_property
from typing import Self

from client_app import results, visits
from client_app.briefing import agreed_schema, received_totals
from client_app.encoders import SiteEncoders
from client_app.home import Home
from client_app.local_data import LocalData
from client_app.profile import profile_of
from client_app.release import Release
from client_app.scoring import Scorer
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
from fedsift.storage.models import save_model
from fedsift.storage.site import Agreement, Enrolment, Generation
from fedsift.storage.store import Store
from fedsift.values import JOINT, FinalScores, Schema, Terms
from strategies.method import Enrolled, method_of
from strategies.recipe import recipe_of
from strategies.site.learner import Fit, Learner


class Site:
    def __init__(self, home: Home, store: Store, terms: Terms) -> None:
        check_terms(terms, home)
        self._home, self._store, self._terms = home, store, terms
        self._log = SentLog(store.folder / "sent.jsonl", start=visits.latest(store).logged)
        self._method, self._recipe = method_of(terms), recipe_of(terms)
        self.data = LocalData(home, terms)
        self.summands = Summands(home, store, self.data, self._method, self._trials, self._scores)
        self._release = Release(home.policy, terms, self.data, self._log)
        labelled, unlabelled = self.data.samples.fingerprints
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
            site.data.inspect()
            if earlier:
                site._check_unchanged(earlier)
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
            results.save(self._home, self._store, self.data, self._log, common, *self._closed)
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
            contributions = self._method.contribute(inputs, request.room)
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
        for outdated in ("_learner", "_scorer"):
            vars(self).pop(outdated, None)

        encoders = self._encoders(request, Generation())
        model = encoders.personal().finished()
        save_model(model, self._store.model_folder(final=False))
        self._store.save_generation(request.base + 1, encoders.generation(), request.committed)
        self._note_visit(enrolled=request.stamp)
        if self._terms.privacy:
            return protocol.Scores()
        return protocol.Scores(correct=self._scorer.correct(model), trials=self._trials())

    def _offer(self, request: protocol.Offer) -> protocol.Bids:
        plan = self._terms.plan
        collect_follows = plan.upload == "on-collect"
        encoders = self._encoders(request, self._store.generation(request.base))
        fit = encoders.personal()
        correct, trials = self._scorer.correct(fit.model()), self._learner.round_trials(fit)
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
        model = self._encoders(request, self._store.generation(request.base)).personal().finished()
        save_model(model, self._store.model_folder(final=True))
        self._store.prune()
        scores = self._scorer.final_scores(model)
        self._closed = model, scores
        if self._terms.standing:
            self._note_visit(closed=request.stamp, model=visits.model_hash(self._store))
        return protocol.Closed(scores=scores, rho=self.summands.spent())

    def _encoders(self, step: protocol.Step, generation: Generation) -> SiteEncoders:
        self._learner.hyperparameters = step.hyperparameters
        return SiteEncoders(self._recipe, self._learner, generation, step)

    def _trials(self) -> Array | None:
        """They are of the site's whole model, so a site that withholds a modality has none."""
        return self._learner.enrolment_trials() if self.data.shares_everything else None

    def _scores(self, hyperparameters: dict[str, float]) -> FinalScores:
        self._learner.hyperparameters = hyperparameters
        return self._scorer.final_scores(Fit(self._learner, {}).model())

    @cached_property
    def _learner(self) -> Learner:
        enrolment = self._store.load(Enrolment)
        totals = self.summands.totals(enrolment.schema_, enrolment.received)
        enrolled = Enrolled(
            site=self._home.name,
            schema=enrolment.schema_,
            priors=enrolment.priors,
            totals=totals,
            others=self.summands.others(totals, enrolment.counted),
            inputs=lambda schema: self.data.inputs_to_fit(schema, enrolment.scales),
            shapes=self.data.shapes,
        )
        return self._method.learner(enrolled)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.data.samples, self._learner.inputs)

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

    def _begin_visit(self) -> None:
        state = visits.state_of(self.data, self._home.policy)
        if state != visits.latest(self._store).state:
            self.data.inspect()
        self._log.start = self._log.end()
        visits.begin(self._store, state, self.summands.affords_edition(), self._log.start)

    def _note_visit(self, **changes: object) -> None:
        if self._terms.standing:
            visits.note(self._store, **changes)
