"""A site as a party to a run. The first request that names a term fixes it, in the store."""

import logging
from difflib import get_close_matches
from functools import cached_property
from typing import ClassVar

from client_app import consent
from client_app.home import Home
from client_app.store import NoStoreError, Store, Terms
from fedsift import protocol
from fedsift.common.records import Record
from fedsift.common.references import is_reference
from fedsift.common.words import some
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from strategies.recipe import is_installed

log = logging.getLogger("fedsift")


class Party:
    ANSWERS: ClassVar[tuple[type[protocol.Request], ...]] = protocol.ROUNDS
    unlisted = ""
    """What its owner should know, if the study's classes leave samples out."""

    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store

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
