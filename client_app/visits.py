"""What a site remembers from one visit to the next, so that nothing is sent twice."""

import hashlib
import secrets

from client_app.local_data import LocalData
from fedsift import limits
from fedsift.config.policy import Policy
from fedsift.errors import UserError
from fedsift.storage.models import open_model
from fedsift.storage.site import Enrolment, Erasures, Generation, Visit
from fedsift.storage.store import Store

_NO_BEARING = {"hold", "log_contents", "allow_code", "peers", "min_sites", "secure_sum"}
"""The owner's settings that change nothing that a visit sends."""


def state_of(data: LocalData, policy: Policy) -> str:
    """A hash of these samples and of the owner's settings."""
    samples = data.samples
    about = samples.fingerprints, [column.shape() for column in samples.columns.values()]
    return hashed(about, policy)


def hashed(about: object, policy: Policy) -> str:
    settings = policy.model_dump(exclude=_NO_BEARING)
    return hashlib.sha256(repr([about, settings]).encode()).hexdigest()


def latest(store: Store) -> Visit:
    return store.find(Visit) or Visit()


def note(store: Store, **changes: object) -> None:
    store.save(latest(store).but(**changes))


def begin(store: Store, state: str, local: str, affords_edition: bool, log_end: int) -> None:
    """Start a visit. A new `state` gets a new edition, unless too little epsilon is left for one.

    Then the old sums stand. If only what is `local` has changed, the model is fitted anew.
    """
    # These come first, since a damaged one clears the run's other files.
    is_enrolled = store.find(Enrolment) and store.find(Generation, "generation-1")
    visit = latest(store)
    if state != visit.state:
        is_new = affords_edition or not visit.edition
        if affords_edition:
            store.drop("noised-*")
        edition = secrets.token_hex(8) if is_new else visit.edition
        visit = Visit(state=state, edition=edition, count=visit.count)
        store.drop("spent")
    has_news = visit.local not in ("", local)
    if has_news or not is_enrolled:
        visit.enrolled = ""
    if has_news or visit.model != model_hash(store):
        visit.closed = ""
    store.save(visit.but(local=local, logged=log_end, count=visit.count + 1))


def keep_erasures(store: Store, told: list[bytes]) -> list[bytes]:
    """Remember these sealed erasures. Returns those that the coordinator seems to have lost."""
    erasures = store.find(Erasures) or Erasures()
    kept = set(erasures.seals)
    if not kept.issuperset(told):
        store.save(erasures.but(seals=sorted(kept.union(told))))
    return sorted(kept.difference(told))[: limits.SITES]


def model_hash(store: Store) -> str:
    folder = store.root / "model"
    try:
        open_model(folder)
    except UserError:
        return "none"
    return hashlib.sha256((folder / "model.json").read_bytes()).hexdigest()
