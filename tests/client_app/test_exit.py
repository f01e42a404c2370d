"""What leaves a site, whatever the coordinator asks."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from client_app.home import Home
from client_app.release import _stir, eligible, too_rare
from client_app.site import Site
from client_app.store import NoStoreError, Store
from fedsift import protocol
from fedsift.config.policy import Policy
from fedsift.config.settings import Settings
from fedsift.data.federation import reading_of
from fedsift.data.samples import Column, Samples
from fedsift.errors import UserError
from fedsift.models.encoders import is_head, parts_of
from fedsift.models.model import Model
from fedsift.schema import agreement, frame
from server_app.catalogue import BUILT_IN
from tests.support.data import CLASSES, waves, write_site
from tests.support.runs import meddling, run

pytestmark = pytest.mark.usefixtures("narrow")
RUN = "0" * 16
DESCRIBE = protocol.Describe(
    sums=True, run=RUN, version=protocol.VERSION, reading=reading_of(Settings())
)
PLANS = {name: each({"epochs": 1}).final_plan() for name, each in BUILT_IN.items()}


class Asked:
    """A site with `private=acc`, and a coordinator that keeps to no strategy."""

    def __init__(self, folder, secret, plan=PLANS["fedavg"]):
        labels, rng = np.arange(24) % 3, np.random.default_rng(0)
        columns = {
            "acc": waves(np.random.default_rng(secret), labels, 2, 16) * (1 + secret),
            "gyro": waves(rng, labels, 2, 16),
            "lab": rng.normal(size=(24, 3)) + labels[:, None],
        }
        samples = Samples(
            source="site",
            ids=[*map(str, range(24))],
            labels=[(CLASSES[label],) for label in labels],
            columns={name: Column.of_array(array) for name, array in columns.items()},
            test=np.arange(24) >= 18,
        )
        self.home = Home(
            "site", Path(folder), Policy(private="acc"), lambda _: samples, lambda *_: []
        )
        self.restart()
        self.description = protocol.Description.unpack(self.ask(DESCRIBE))
        self.schema = agreement.build([self.description], plan)
        self.base = 0

    def restart(self):
        self.site = Site(self.home, Store(self.home.store, RUN))

    def ask(self, request):
        return self.site.answer(request, 0)

    def sign(self, plan):
        reply = protocol.Signatures.unpack(
            self.ask(protocol.Sign(run=RUN, schema_=self.schema, plan=plan, room=10**7))
        )
        self.scales = reply.moments
        return reply

    def enrol(self, plan):
        parts = parts_of(plan, self.schema, self.schema.modalities)
        draft = protocol.Draft(run=RUN, schema_=self.schema, plan=plan, parts=parts, most=10**8)
        initial = protocol.Initial.unpack(self.ask(draft))
        deliveries = [
            protocol.Delivery(part=part, group=index, snapshot=weights)
            for part, candidates in initial.weights.items()
            for index, weights in enumerate(candidates)
        ]
        enrol = protocol.Enrol(run=RUN, scales=self.scales, head_starts={}, deliveries=deliveries)
        self.trials = protocol.Scores.unpack(self.ask(enrol)).trials
        self.base = 1
        return initial

    def step(self, kind, reply, round, **fields):
        answer = self.ask(kind(run=RUN, round=round, base=self.base, **fields))
        self.base += kind is not protocol.Close
        return reply.unpack(answer)

    def do(self, action, plan, round, upload):
        """The reply, without the scores and impacts that a private modality may move."""
        if action in ("sign", "enrol"):
            return getattr(self, action)(plan).pack(), repr(getattr(self, "trials", None))
        if action == "offer":
            reply = self.step(protocol.Offer, protocol.Bids, round, upload=upload, room=10**7)
            bids = {part: bid.but(impact=0) for part, bid in reply.bids.items()}
            return reply.but(correct=0, bids=bids).pack()
        if action == "collect":
            return self.step(
                protocol.Collect, protocol.Uploads, round, upload=upload, room=10**7
            ).pack()
        if action == "close":
            return self.step(protocol.Close, protocol.FinalScores, round).majority_correct
        if action == "undo":
            self.base = max(1, self.base - 1)
            return None
        self.restart()
        return self.ask(DESCRIBE) if action == "describe" else None


CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "joint": st.sampled_from([None, "inputs", "features", "decisions"]),
        "joint_from": st.sampled_from([0, 2, 99]),
        "encoder": st.sampled_from(["auto", "head", "mlp", "batch-norm"]),
        "signature": st.sampled_from(["none", "classes", "mean", "subspace"]),
        "signature_of": st.sampled_from(["embedder", "raw"]),
        "train": st.sampled_from(["before-bid", "on-collect"]),
        "upload": st.sampled_from(["with-offer", "on-collect", "never"]),
        "fusion": st.sampled_from(["linear", "sum", "forest", "weighted"]),
        "candidates": st.sampled_from([1, 2]),
        "keep_trained": st.booleans(),
        "impact": st.booleans(),
        "bits": st.sampled_from([4, 32]),
    },
)


def valid(plan):
    stacked = plan.joint == "inputs"
    plan = plan.but(joint_from=0) if stacked else plan
    return plan.but(fusion="linear") if plan.joint and plan.fusion == "weighted" else plan


plans = st.builds(
    lambda p, changes: valid(p.but(**changes)), st.sampled_from([*PLANS.values()]), CHANGES
)
ACTIONS = (
    ["offer"] * 3 + ["collect"] * 2 + ["sign", "enrol", "close", "undo", "restart", "describe"]
)
EVERY_PART = ["acc", "gyro", "lab", protocol.JOINT]
steps = st.tuples(
    st.sampled_from(ACTIONS),
    st.integers(0, 1),
    st.integers(1, 3),
    st.sampled_from([EVERY_PART, ["acc"], [protocol.JOINT]]),
)


@settings(max_examples=60, phases=[Phase.generate])  # shrinking would take minutes
@given(st.tuples(plans, plans), st.lists(steps, min_size=2, max_size=8))
def test_nothing_that_is_sent_depends_on_a_private_modality(two_plans, later):
    def transcript(secret):
        with tempfile.TemporaryDirectory() as folder:
            site = Asked(folder, secret, two_plans[0])
            found = [site.description.pack(), site.sign(two_plans[0]).pack()]
            found += [site.do(action, two_plans[0], 1, EVERY_PART) for action in ("enrol", "offer")]
            for action, which, round, upload in later:
                found.append("refused")
                with suppress(UserError, NoStoreError):
                    found[-1] = site.do(action, two_plans[which], round, upload)
            return found

    assert transcript(0) == transcript(1)


def test_under_sift_neither_the_sums_nor_the_trials_depend_on_a_private_modality(tmp_path):
    def transcript(secret):
        site = Asked(tmp_path / str(secret), secret, PLANS["sift"])
        return [
            site.do(a, PLANS["sift"], 1, EVERY_PART) for a in ("sign", "enrol", "offer", "collect")
        ]

    first = transcript(0)
    assert first == transcript(1)
    assert sorted(protocol.Signatures.unpack(first[0][0]).scatters) == ["gyro", "lab"]


def test_the_few_samples_that_lack_a_label_are_in_no_mean():
    targets = np.c_[np.arange(10) > 0, np.arange(10) % 2 == 0]
    assert eligible(targets, np.arange(10), 3).tolist() == list(range(1, 10))


def test_the_same_transcript_does_show_a_modality_that_is_not_private(tmp_path):
    def update(secret):
        site = Asked(tmp_path / str(secret), secret)
        site.home = replace(site.home, policy=Policy())
        site.restart()
        return [site.do(a, PLANS["fedavg"], 1, EVERY_PART) for a in ("sign", "enrol", "offer")][-1]

    assert update(0) != update(1)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_runs_terms_are_fixed_once(tmp_path, restarted):
    site, plan = Asked(tmp_path, 0), PLANS["fedavg"]
    assert not is_head(plan, site.schema, "acc")
    site.sign(plan)
    site.enrol(plan)
    scales = {"lab": site.scales["lab"].but(count=1)}
    for request in (
        protocol.Sign(run=RUN, schema_=site.schema, plan=plan.but(joint="features", joint_from=99)),
        protocol.Sign(run=RUN, schema_=site.schema.but(moments={}), plan=plan),
        DESCRIBE.but(reading=DESCRIBE.reading.but(seed=1)),
        protocol.Enrol(run=RUN, scales=scales, head_starts={}),
    ):
        if restarted:
            site.restart()
        with pytest.raises(UserError, match="has changed the run's"):
            site.ask(request)
    offer = site.step(protocol.Offer, protocol.Bids, 1, upload=EVERY_PART)
    assert sorted(offer.updates) == sorted(offer.bids) == ["gyro", "lab"]


def write_clinics(root, loads):
    """`loads` gives the viral load of some rows of the clinic `north`. No other has any."""
    for index, name in enumerate(["north", "south", "west"]):
        rng, labels = np.random.default_rng(index), np.arange(60) % 2
        table = pd.DataFrame(
            {"label": labels, "glucose": rng.normal(5 + 3 * labels), "load": np.nan}
        )
        table["split"] = ["train"] * 48 + ["test"] * 12
        for row, load in loads.items() if name == "north" else ():
            table.loc[row, "load"] = load
        (root / name).mkdir(parents=True)
        table.to_csv(root / name / "samples.csv", index=False, na_rep="NA")
    return root


def replies(data, **settings):
    sent = []
    run(data, grid=meddling(lambda _, answer: sent.append(answer()) or sent[-1]), **settings)
    return sent


@pytest.mark.slow(but=["common0-sift", "common1-scaffold", "common?-mmfed"])
@pytest.mark.parametrize("strategy", ["sift", "fedavg", "fmcl", "pacfl", "mmfed", "scaffold"])
@pytest.mark.parametrize("common", [{}, {row: 20.0 + row for row in range(0, 40, 2)}])
def test_a_value_that_too_few_samples_hold_influences_nothing_that_leaves(
    tmp_path, strategy, common
):
    """Alone in its column, or alone in its class."""
    first, second = (
        replies(
            write_clinics(tmp_path / str(v), common | {7: v}), strategy=strategy, min_class_size=10
        )
        for v in (48213, 5)
    )
    assert first[:-3] == second[:-3]  # the last are the scores of training alone, among others


def test_a_site_with_no_value_does_not_count_as_zeros(tmp_path):
    done = run(
        write_clinics(tmp_path / "data", {row: 100.0 + row for row in range(21)}), strategy="fedavg"
    )
    moments = Model.open(done.out / "sites/west/model").schema_.moments["table"]
    assert moments.counts.tolist() == [144, 21]
    assert (moments.mean[1], moments.variance[1]) == pytest.approx((110, np.var(range(21))))


@pytest.mark.parametrize("strategy", ["sift", "fedavg", "mmfed"])
def test_a_modality_or_channel_that_too_few_samples_hold_is_in_no_update(signals, strategy):
    def sent(level):
        labels, rng = np.arange(45) % 3, np.random.default_rng(0)
        acc, gyro = waves(rng, labels), np.full((45, 32, 2), np.nan)
        gyro[:2], acc[:2, :, 0], acc[2:, :, 0] = level, level, np.nan
        write_site(signals / "s0.npz", 0, acc=acc, gyro=gyro, split=["train"] * 45)
        done = run(signals, {"sift.share": 1}, strategy=strategy)
        return [part.encoders[0].weights for part in done.state.parts.values()]

    np.testing.assert_equal(sent(1.0), sent(7.0))


def test_a_small_tables_sums_are_not_those_of_its_rows(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(10) % 2
    table = rng.normal(size=(10, 3)).astype("f4")
    write_site(tmp_path / "data/a.npz", 0, acc=table, gyro=None, label=labels, split=["train"] * 10)
    for fewest in (1, 5):
        state = run(tmp_path / "data", rounds=0, min_class_size=fewest).state
        scores = frame.standardise(table[labels == 0], state.schema_.moments["acc"])
        exact = frame.coordinates(scores, state.schema_.modalities["acc"]).mean(axis=0)
        gap = np.abs(state.members["a"].signatures["acc"].vectors[0] - exact).max()
        assert gap < 1e-5 if fewest == 1 else 0.01 < gap < 0.5
    stirred = _stir(table)
    assert stirred.mean(axis=0) == pytest.approx(table.mean(axis=0), abs=1e-6)
    assert np.cov(stirred.T) == pytest.approx(np.cov(table.T), abs=1e-6)
    assert np.linalg.norm(stirred[:, None] - table, axis=2).min() > 0.1


@given(st.integers(0, 10**6), st.integers(2, 5), st.booleans())
def test_no_class_mean_is_left_with_too_few_values(seed, fewest, several):
    rng = np.random.default_rng(seed)
    targets = (
        rng.random((30, 3)) < 0.3 if several else np.eye(3, dtype=bool)[rng.integers(3, size=30)]
    )
    column = Column.of_array(np.where(rng.random((30, 4)) < [1, 0.8, 0.3, 0.1], 1.0, np.nan))
    while (cells := too_rare(column, targets, fewest)).any():
        column = column.without(cells)
    assert column.known[:, 0].all()
    for members in [*targets.T, np.ones(30, bool)]:
        counts = column.known[members].sum(axis=0)
        assert ((counts == 0) | (counts >= min(fewest, members.sum()))).all()
