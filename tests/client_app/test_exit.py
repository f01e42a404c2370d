"""Nothing that leaves a site depends on a private modality, whatever the coordinator asks."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from fedsift import protocol
from fedsift.config.policy import Policy
from fedsift.errors import UserError
from fedsift.models.designs import is_head, parts_of
from fedsift.schema import agreement
from fedsift.storage.store import NoStoreError
from fedsift.values import JOINT
from server_app.catalogue import BUILT_IN
from strategies.method import method_of
from tests.support.site import RUN, AskedSite, made_up_samples

pytestmark = pytest.mark.usefixtures("narrow")
TERMS = {name: kind({"epochs": 1}).run_terms() for name, kind in BUILT_IN.items()}
EVERY_PART = ["acc", "gyro", "lab", JOINT]


class Coordinator:
    """It keeps to no strategy. Its one site has `private=acc`."""

    def __init__(self, folder, secret, terms=TERMS["fedavg"], private="acc"):
        self.site = AskedSite(folder, made_up_samples(secret), Policy(private=private))
        self.terms, self.description = terms, self.site.describe(terms)
        self.schema = agreement.build([self.description.profile], method_of(terms).framed)
        self.base = 0

    def sign(self):
        request = protocol.Sign(run=RUN, schema_=self.schema, modalities=EVERY_PART[:3], room=10**7)
        reply = protocol.Signatures.unpack(self.site.ask(request))
        sent = reply.contributions
        self.scales = {name: sent[name].moments for name in sent if sent[name].moments}
        return reply

    def enrol(self):
        parts = parts_of(self.terms.training, self.schema, self.schema.modalities)
        draft = protocol.Draft(run=RUN, schema_=self.schema, parts=parts, room=10**8)
        initial = protocol.Initial.unpack(self.site.ask(draft))
        deliveries = [
            protocol.Delivery(part=part, group=index, snapshot=weights)
            for part, candidates in initial.weights.items()
            for index, weights in enumerate(candidates)
        ]
        enrol = protocol.Enrol(
            run=RUN, schema_=self.schema, scales=self.scales, deliveries=deliveries
        )
        scores = protocol.Scores.unpack(self.site.ask(enrol))
        self.base = 1
        return initial.pack() + scores.but(correct=0).pack()

    def step(self, kind, reply, round, **fields):
        answer = self.site.ask(kind(run=RUN, round=round, base=self.base, **fields))
        self.base += kind is not protocol.Close
        return reply.unpack(answer)

    def do(self, action, terms=None, round=1, upload=EVERY_PART):
        """The reply, without the scores and impacts that a private modality may move."""
        match action:
            case "sign":
                return self.sign().pack()
            case "enrol":
                return self.enrol()
            case "offer":
                reply = self.step(protocol.Offer, protocol.Bids, round, upload=upload, room=10**7)
                bids = {part: bid.but(impact=0) for part, bid in reply.bids.items()}
                return reply.but(correct=0, bids=bids).pack()
            case "collect":
                return self.step(
                    protocol.Collect, protocol.Uploads, round, upload=upload, room=10**7
                ).pack()
            case "close":
                return self.step(protocol.Close, protocol.Closed, round).scores.majority_correct
            case "describe":
                return self.site.describe(terms).profile.pack()
            case "undo":
                self.base = max(1, self.base - 1)
            case "restart":
                self.site.restart()
        return None


PLAN_CHANGES = {
    "signature": st.sampled_from(["none", "classes", "mean", "subspace"]),
    "train": st.sampled_from(["before-bid", "on-collect"]),
    "upload": st.sampled_from(["with-offer", "on-collect", "never"]),
    "fusion": st.sampled_from(["linear", "sum", "forest", "weighted"]),
    "impact": st.booleans(),
    "bits": st.sampled_from([4, 32]),
}
TRAINING_CHANGES = {
    "joint": st.sampled_from([None, "inputs", "features", "decisions"]),
    "joint_from": st.sampled_from([0, 2, 99]),
    "encoder": st.sampled_from(["auto", "head", "mlp", "batch-norm"]),
    "candidates": st.sampled_from([1, 2]),
    "keep_trained": st.booleans(),
}


@st.composite
def any_terms(draw):
    """A built-in strategy's, with any changes that leave them possible to run."""
    terms = draw(st.sampled_from([*TERMS.values()]))
    plan = terms.plan.but(**draw(st.fixed_dictionaries({}, optional=PLAN_CHANGES)))
    training = terms.training.but(**draw(st.fixed_dictionaries({}, optional=TRAINING_CHANGES)))
    if training.joint == "inputs":
        training.joint_from = 0
    if training.joint and plan.fusion == "weighted":
        plan.fusion = "linear"
    terms = terms.but(plan=plan, training=training)
    if terms.strategy == "sift":
        terms.method = TERMS["sift"].method if plan == TERMS["sift"].plan else ""
    if "embedder" in terms.options:
        terms.options = terms.options | {"embedder": draw(st.booleans())}
    return terms


ACTIONS = [
    *["offer"] * 3,
    *["collect"] * 2,
    "sign",
    "enrol",
    "close",
    "undo",
    "restart",
    "describe",
]
steps = st.tuples(
    st.sampled_from(ACTIONS),
    st.integers(0, 1),
    st.integers(1, 3),
    st.sampled_from([EVERY_PART, ["acc"], [JOINT]]),
)


@settings(max_examples=40, phases=[Phase.generate])  # shrinking would take minutes
@given(st.tuples(any_terms(), any_terms()), st.lists(steps, min_size=2, max_size=8))
def test_nothing_that_is_sent_depends_on_a_private_modality(two_terms, later):
    def transcript(secret):
        with tempfile.TemporaryDirectory() as folder:
            coordinator = Coordinator(folder, secret, two_terms[0])
            replies = [coordinator.description.pack()]
            replies += [coordinator.do(action) for action in ("sign", "enrol", "offer")]
            for action, which, round, upload in later:
                replies.append("refused")
                with suppress(UserError, NoStoreError):
                    replies[-1] = coordinator.do(action, two_terms[which], round, upload)
            return replies

    assert transcript(0) == transcript(1)


def test_under_sift_neither_the_sums_nor_the_trials_depend_on_a_private_modality(tmp_path):
    def transcript(secret):
        coordinator = Coordinator(tmp_path / str(secret), secret, TERMS["sift"])
        return [coordinator.do(action) for action in ("sign", "enrol", "offer", "collect")]

    first = transcript(0)
    assert first == transcript(1)
    sent = protocol.Signatures.unpack(first[0]).contributions
    assert sorted(sent) == ["gyro"] and sent["gyro"].scatter  # the table is too small


def test_the_same_transcript_does_show_a_modality_that_is_not_private(tmp_path):
    def update(secret):
        coordinator = Coordinator(tmp_path / str(secret), secret, private="")
        return [coordinator.do(action) for action in ("sign", "enrol", "offer")][-1]

    assert update(0) != update(1)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_runs_terms_are_fixed_once(tmp_path, restarted):
    coordinator, terms = Coordinator(tmp_path, 0), TERMS["fedavg"]
    site, schema = coordinator.site, coordinator.schema
    assert not is_head(terms.training, schema, "acc")
    coordinator.sign()
    coordinator.enrol()
    joint = terms.but(training=terms.training.but(joint="features", joint_from=99))
    for request in (
        protocol.Describe(run=RUN, terms=joint),
        protocol.Describe(run=RUN, terms=terms.but(reading=terms.reading.but(seed=1))),
        protocol.Describe(run=RUN, terms=terms.but(standing=True)),
        protocol.Sign(run=RUN, schema_=schema.but(moments={}), modalities=["lab"], room=10**7),
        protocol.Enrol(
            run=RUN, schema_=schema, scales={"lab": coordinator.scales["lab"].but(count=1)}
        ),
    ):
        if restarted:
            site.restart()
        with pytest.raises(UserError, match="has changed the run's"):
            site.ask(request)
    offer = coordinator.step(protocol.Offer, protocol.Bids, 1, upload=EVERY_PART)
    assert sorted(offer.updates) == sorted(offer.bids) == ["gyro", "lab"]


def test_importing_fedsift_switches_the_libraries_telemetry_off():
    code = (
        "import fedsift, flwr.supercore.telemetry as flower, huggingface_hub.constants as hub;"
        "print(flower.FLWR_TELEMETRY_ENABLED, hub.HF_HUB_DISABLE_TELEMETRY)"
    )
    plain = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert subprocess.check_output([sys.executable, "-c", code], env=plain).split() == [
        b"0",
        b"True",
    ]
