"""A site in a standing federation. Each visit may find other data, classes and frames."""

import hashlib
import secrets
from typing import Any

from client_app import consent
from client_app.home import Home
from client_app.site import Site
from client_app.store import Store, Terms, Visit
from fedsift import protocol
from fedsift.errors import UserError
from fedsift.models.model import Model

_APART = {"hold", "log_contents", "allow_code", "peers", "min_sites", "secure_sum"}
"""The owner's settings that change nothing that a visit sends."""


class Visitor(Site):
    ANSWERS = protocol.VISITING

    def __init__(self, home: Home, store: Store) -> None:
        super().__init__(home, store)
        self._visit = store.find(Visit) or Visit()
        store.log.start = self._visit.logged

    def greet(self, request: protocol.Greet) -> protocol.Greeting:
        whole, enrolled = self._read(request), self._store.is_enrolled()
        samples = self._listed(whole, request.privacy)
        count = self._visit.count
        about = samples.fingerprints, [c.shape() for c in samples.columns.values()]
        state = hashlib.sha256(
            repr([about, self._home.policy.model_dump(exclude=_APART)]).encode()
        ).hexdigest()
        if state != self._visit.state or not self._store.has(Terms):
            self._inspect(whole, self._permitted(request.reading))
            self._store.save(Terms.of(consent.study_of(request), samples.fingerprints))
            new = state != self._visit.state and self._new_edition(request)
            self._visit = Visit(
                state=state, edition=secrets.token_hex(8) if new else self._visit.edition
            )
        self._samples, self._store.log.start = samples, self._store.log.end()
        self._note(logged=self._store.log.start, count=count + 1)
        visit = self._visit
        return protocol.Greeting(
            edition=visit.edition,
            refitted=visit.refitted * enrolled,
            finished=visit.finished * (visit.model == self._model_hash()),
            description=None if visit.edition == request.edition else self._description(request),
        )

    def _new_edition(self, request: protocol.Greet) -> bool:
        return True

    def contribute(self, request: protocol.Contribute) -> protocol.Signatures:
        self._adopt(request)
        rows = self._release.described.summarised
        try:
            return self._signatures(request, {m: rows[m] for m in rows if m in request.modalities})
        finally:
            self._forget()  # this may have been the next frame, in which no model is made yet

    def refit(self, request: protocol.Refit) -> protocol.Scores:
        self._note(refitted="")
        self._store.save(self._adopt(request.setup))
        enrolment = protocol.Enrol(
            **{key: getattr(request, key) for key in protocol.Enrol.model_fields}
        )
        scores = self.enrol(enrolment)
        self._note(refitted=request.stamp)
        return scores

    def finish(self, request: protocol.Finish) -> protocol.FinalScores:
        scores = self.close(request)
        self._note(finished=request.stamp, model=self._model_hash())
        return scores

    def _about(self, model: Model) -> dict[str, Any]:
        return super()._about(model) | {"visits": self._visit.count}

    def _adopt(self, request: protocol.Setup) -> protocol.Sign:
        if request.plan.signature != "sums":
            raise UserError("The coordinator asks a visitor for something other than sums.")
        self._forget()
        terms = protocol.Sign(run=request.run, schema_=request.schema_, plan=request.plan)
        self._setup = self._consented(terms)
        return terms

    def _forget(self) -> None:
        for follows in ("_setup", "_schema", "_recipe", "_learner", "_scorer"):
            vars(self).pop(follows, None)

    def _note(self, **changes: object) -> None:
        self._visit = self._visit.but(**changes)
        self._store.save(self._visit)

    def _model_hash(self) -> str:
        folder = self._store.model(final=True)
        try:
            Model.open(folder)
        except UserError:
            return "none"
        return hashlib.sha256((folder / "model.json").read_bytes()).hexdigest()
