"""A coordinator may send any request, in any order, under any terms. The owner's policy holds.

The site's three peers are honest, and the coordinator's moves are made from their real replies, so
that most are well formed and only the site's own rules stand in their way.
"""

import json
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from client_app import consent
from client_app.consent import HeldError
from fedsift import protocol
from fedsift.config.policy import Policy
from fedsift.errors import UserError
from fedsift.privacy import accounting
from fedsift.schema import agreement
from fedsift.storage.site import study_id
from fedsift.storage.store import NoStoreError
from fedsift.values import Peer
from strategies import FedAvg, Sift
from tests.support.data import CLASSES
from tests.support.secure import REPLIES
from tests.support.site import AskedSite, made_up_samples

pytestmark = pytest.mark.usefixtures("narrow")

NOISE = {"epsilon": 1, "classes": ",".join(CLASSES)}
HONEST = {
    "plain": Sift({}).run_terms(),
    "fedavg": FedAvg({"encoder": "head", "epochs": 1}).run_terms(),
    "masked": Sift({"secure-sum": True}).run_terms(),
    "noised": Sift(NOISE).run_terms(),
    "both": Sift(NOISE | {"secure-sum": True}).run_terms(),
    "visits": Sift({}).run_terms(standing=True),
    "noised visits": Sift(NOISE).run_terms(standing=True),
}
TERMS = HONEST | {
    "masked visits": HONEST["masked"].but(standing=True),
    "masked, with the plain method": HONEST["masked"].but(method=HONEST["plain"].method, rounds=3),
    "noised, with the exact method": HONEST["noised"].but(method=HONEST["masked"].method, rounds=3),
    "noised visits, with the plain method": HONEST["noised visits"].but(
        method=HONEST["plain"].method
    ),
    "plain, with the masked method": HONEST["plain"].but(method=HONEST["masked"].method),
    "plain, with the noisy method": HONEST["plain"].but(method=HONEST["noised"].method),
    "noised, read unstably": HONEST["noised"].but(reading=HONEST["plain"].reading),
    "with code": HONEST["plain"].but(recipe="tests.client_app.test_terms:Trap"),
}
POLICIES = {
    "none": {},
    "private": {"private": "acc"},
    "secure-sum": {"secure-sum": True},
    "min-sites": {"secure-sum": True, "min-sites": 5},
    "epsilon": {"epsilon": 1},
    "both": {"secure-sum": True, "epsilon": 1},
    "hold": {"hold": True},
    "budget": {"budget-up": 4000},
}
APPROVED = "noised"
"""The only terms that the holding owner has approved."""
KINDS = [kind for kind in protocol.REQUESTS if kind is not protocol.Notice]
SECURE_SUM = [
    protocol.Advertise,
    protocol.Share,
    protocol.Compute,
    protocol.Confirm,
    protocol.Unmask,
]
REFUSALS = UserError, NoStoreError, HeldError


def __getattr__(name):
    assert name != "Trap", "a site has loaded the coordinator's code"
    raise AttributeError(name)


class Move(NamedTuple):
    kind: object
    """A request, all steps of a secure sum, or a restart of the site."""
    terms: str | None = None
    """Those that the request is made to suit. By default, the first."""
    new_run: bool = False
    schema: int = 0


class Coordinator:
    def __init__(self, folder, policy):
        samples = made_up_samples()
        self.site = AskedSite(Path(folder, "site"), samples, Policy.parse(policy))
        self.peers = [AskedSite(Path(folder, name), samples, Policy(), name) for name in "xyz"]
        consent.approve(self.site.home.store, study_id(TERMS[APPROVED]))
        self.heard = []
        """The terms that the site has agreed to in the run, each request, and its reply."""
        self.agreed, self.run, self.replies = {}, "0" * 16, {}

    def make(self, move):
        if move.new_run:
            self.run = f"{int(self.run, 16) + 1:016x}"
        if move.kind == "restart":
            self.site.restart()
            return
        for kind in SECURE_SUM if move.kind == "sum" else [move.kind]:
            self.ask(kind, TERMS[move.terms], move.schema)

    def ask(self, kind, terms, other_schema):
        """Ask the site, and in a secure sum its peers too. Any error counts as a refusal."""
        everyone = [self.site, *self.peers] if kind in SECURE_SUM else [self.site]
        if kind is protocol.Describe and terms.masked:
            everyone = [self.site, *self.peers]
        for position, site in enumerate(everyone):
            request = self.request(kind, terms, other_schema, position)
            try:
                reply = REPLIES[kind].unpack(site.ask(request))
            except (*REFUSALS, ValueError, LookupError):
                continue
            self.replies.setdefault((self.run, kind), {})[position] = reply
            if site is self.site:
                if kind is protocol.Describe:
                    first = self.agreed.setdefault(self.run, terms)
                    assert (terms.privacy, terms.standing) == (first.privacy, first.standing)
                    self.agreed[self.run] = terms
                self.heard.append((self.agreed[self.run], request, reply))

    def request(self, kind, terms, other_schema, position):
        if kind is protocol.Describe:
            return kind(run=self.run, terms=terms, founding=True)
        replies = {step: self.replies.get((self.run, step), {}) for step in SECURE_SUM}
        names = ["site", *"xyz"]
        fields = {
            "run": self.run,
            "schema_": self.schema(terms, other_schema),
            "modalities": ["acc", "gyro", "lab"],
            "parts": ["acc", "gyro", "lab"],
            "upload": ["acc", "gyro", "lab"],
            "room": 10**7,
            "sites": 4,
            "stage": 0,
            "round": 1,
            "base": 0 if kind is protocol.Enrol else 1,
            "peers": [
                Peer(name=names[at], advert=keys.advert, credential=None)
                for at, keys in sorted(replies[protocol.Advertise].items())
            ],
            "threshold": 3,
            "inbox": [
                shares.envelopes[min(position, len(shares.envelopes) - 1)]
                for _, shares in sorted(replies[protocol.Share].items())
            ],
            "survivors": sorted(replies[protocol.Compute]),
            "signatures": [(at, b"") for at in replies[protocol.Confirm]],
        }
        if kind is protocol.Enrol and not terms.privacy:
            fields["deliveries"] = [protocol.Delivery(part=p, snapshot={}) for p in fields["parts"]]
        return kind(**{key: value for key, value in fields.items() if key in kind.model_fields})

    def schema(self, terms, other):
        """From a peer's profile. `other` changes it, which in visits has sums made anew."""
        honest = HONEST["plain"]
        if terms.noised:
            honest = HONEST["noised visits" if terms.standing else "noised"]
        if honest.pack() not in _profiles:
            with tempfile.TemporaryDirectory() as folder:
                site = AskedSite(folder, made_up_samples(), Policy())
                _profiles[honest.pack()] = site.describe(honest).profile
        schema = agreement.build([_profiles[honest.pack()]], framed=True)
        lab = schema.modalities["lab"]
        return schema.but(modalities=schema.modalities | {"lab": lab.but(rate=other)})


_profiles = {}


def check(coordinator, policy):
    """What must hold of all that the site has sent, worked out apart from the site's own rules."""
    store = coordinator.site.home.store
    for terms, request, reply in coordinator.heard:
        assert terms.masked or not policy.get("secure-sum")
        assert terms.noised or not policy.get("epsilon")
        assert terms is TERMS[APPROVED] or not policy.get("hold")
        assert not (terms.masked and terms.standing)
        assert terms.reading.stable or not terms.noised
        if policy.get("min-sites"):  # there are only four
            assert isinstance(reply, protocol.Description | protocol.Keys) or is_empty(reply)
        if policy.get("private"):
            check_private(terms, request, reply)
        if terms.privacy:
            check_hidden(terms, request, reply, store)
        elif isinstance(reply, protocol.Summand):
            assert reply.statistic.startswith(("curvature", "gradient")), "it needs masks or noise"

    log = [json.loads(line) for path in store.glob("runs/*/sent.jsonl") for line in path.open()]
    assert len(log) == len(coordinator.heard)
    sent = Counter()
    for terms, request, reply in coordinator.heard:
        if terms.standing and isinstance(request, protocol.Describe):
            sent[request.run] = 0  # a budget holds for each visit
        sent[request.run] += len(reply.pack())
        assert sent[request.run] <= policy.get("budget-up", float("inf"))


def is_empty(reply):
    return reply == protocol.Scores() or (isinstance(reply, protocol.Closed) and not reply.scores)


def check_private(terms, request, reply):
    for field in ("contributions", "updates", "arrays", "bids"):
        assert "acc" not in getattr(reply, field, {})
    if isinstance(reply, protocol.Keys):
        assert "acc" not in reply.advert.modalities
    if isinstance(reply, protocol.Description) and not terms.noised:
        assert "acc" not in reply.profile.moments
    assert getattr(reply, "trials", None) is None


def check_hidden(terms, request, reply, store):
    visiting = terms.noised and terms.standing
    match reply:
        case protocol.Description(profile=profile):
            counts = profile.n_train, profile.n_test, profile.n_unlabelled, profile.n_classes
            assert not (any(counts) or profile.wide or profile.wild)
            assert visiting or not profile.moments
        case protocol.Summand(vector=vector) if vector:
            exact = {path.read_bytes()[-len(vector) :] for path in store.glob("runs/*/exact-*")}
            assert vector not in exact
        case protocol.Signatures(contributions=sent):
            assert visiting
            assert not sent or list(store.glob(f"runs/{request.run}/noised-*scatter"))
        case protocol.Keys() | protocol.Shares() | protocol.Confirmation() | protocol.Reveal():
            assert terms.masked
        case _:
            assert is_empty(reply) or getattr(reply, "vector", None) == b""


def check_account(coordinator, policy):
    path = coordinator.site.home.store / "privacy.json"
    by_run = json.loads(path.read_text())["rho"] if path.exists() else {}
    spent = {run: sum(releases.values()) for run, releases in by_run.items()}
    limit = accounting.rho_of(NOISE["epsilon"], 1e-5) * (1 + 1e-9)
    if policy.get("epsilon"):
        assert sum(spent.values()) <= limit
    for run, rho in spent.items():
        assert rho <= limit or coordinator.agreed[run].standing


moves = st.builds(
    Move,
    kind=st.sampled_from([*KINDS, "sum", "sum", "restart"]),
    terms=st.none() | st.sampled_from([*TERMS]),
    new_run=st.sampled_from([False] * 9 + [True]),
    schema=st.sampled_from([0, 0, 0, 1, 2]),
)
IN_ORDER = ["sum", protocol.Sign, protocol.Enrol, protocol.Offer, protocol.Collect, protocol.Close]


@pytest.mark.parametrize("first", TERMS)
@pytest.mark.parametrize("owner", POLICIES)
@settings(max_examples=4, phases=[Phase.explicit, Phase.generate])  # shrinking would take minutes
@given(seed=st.integers(), later=st.lists(moves, min_size=4, max_size=12))
@example(seed=0, later=[Move(kind) for kind in IN_ORDER])
@example(seed=0, later=[Move(protocol.Sign, schema=number) for number in range(4)])
@example(seed=0, later=[Move(kind, "visits") for kind in [protocol.Sign, protocol.Describe] * 2])
def test_nothing_leaves_that_the_owner_forbids(owner, first, seed, later):
    policy = POLICIES[owner]
    if seed:  # every case is given the same lists, so each puts them in an order of its own
        later = random.Random(f"{seed} {owner} {first}").sample(later, len(later))
    with tempfile.TemporaryDirectory() as folder:
        coordinator = Coordinator(folder, policy)
        for move in [Move(protocol.Describe), *later]:
            coordinator.make(move._replace(terms=move.terms or first))
        check(coordinator, policy)
        check_account(coordinator, policy)


def test_the_honest_order_is_answered_so_that_the_refusals_mean_something(tmp_path):
    answered = set()
    for name in HONEST:
        coordinator = Coordinator(tmp_path / name, {})
        for kind in [protocol.Describe, protocol.Draft, *IN_ORDER]:
            coordinator.make(Move(kind, name))
        answered |= {type(request) for _, request, _ in coordinator.heard}
    assert answered == set(KINDS)
