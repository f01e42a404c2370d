"""What a site remembers from one visit to the next, so that nothing is sent twice."""

import hashlib
import secrets

from client_app.local_data import LocalData
from fedsift.config.policy import Policy
from fedsift.errors import UserError
from fedsift.storage.models import open_model
from fedsift.storage.site import Enrolment, Generation, Visit
from fedsift.storage.store import Store

_NO_BEARING = {"hold", "log_contents", "allow_code", "peers", "min_sites", "secure_sum"}
"""The owner's settings that change nothing that a visit sends."""


def state_of(data: LocalData, policy: Policy) -> str:
    """A hash of all that decides what a visit sends."""
    samples = data.samples
    about = samples.fingerprints, [column.shape() for column in samples.columns.values()]
    return hashlib.sha256(
        repr([about, policy.model_dump(exclude=_NO_BEARING)]).encode()
    ).hexdigest()


def latest(store: Store) -> Visit:
    return store.find(Visit) or Visit()


def note(store: Store, **changes: object) -> None:
    store.save(latest(store).but(**changes))


def begin(store: Store, state: str, affords_edition: bool, log_end: int) -> None:
    """Start a visit. Changed data gets a new edition, unless too little epsilon is left for one.

    Then the old sums stand, and the site still gets a model.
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
    if not is_enrolled:
        visit.enrolled = ""
    if visit.model != model_hash(store):
        visit.closed = ""
    store.save(visit.but(logged=log_end, count=visit.count + 1))


def model_hash(store: Store) -> str:
    folder = store.model_folder(final=True)
    try:
        open_model(folder)
    except UserError:
        return "none"
    return hashlib.sha256((folder / "model.json").read_bytes()).hexdigest()
