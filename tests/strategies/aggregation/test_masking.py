"""The secure sum: its arithmetic, its dropouts, and what a site refuses a coordinator."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import fedsift
from fedsift import limits, protocol
from fedsift.config.policy import Policy
from fedsift.deploy.credentials import Roster, provision
from fedsift.errors import RunError, UserError
from fedsift.privacy.identity import fingerprint
from fedsift.privacy.vectors import Field, Format
from fedsift.storage.store import Store
from fedsift.values import Peer
from strategies.aggregation import Participant, Query
from strategies.aggregation.secure import SecureSum
from strategies.sift.estimators.sums import SummedSites, Sums
from strategies.sift.statistics import exact
from tests.support.data import write_signals, write_site
from tests.support.runs import deployed, meddling, run
from tests.support.secure import dying, listening, totals_of
from tests.support.sheets import ward, wards

pytestmark = pytest.mark.usefixtures("narrow")
STEPS = [protocol.Advertise, protocol.Share, protocol.Compute, protocol.Confirm, protocol.Unmask]


def summed(done, modality):
    totals = totals_of(done)
    return exact.summed_sites(totals, totals.arrays, modality)


def is_in_any_total(done, modality):
    fields = [field for arrays in totals_of(done).arrays.values() for field in arrays.items()]
    return any(array.any() for (name, _), array in fields if name == modality)


@given(st.lists(st.integers(2, 64), min_size=1, max_size=4), st.integers(0, 9))
@settings(max_examples=40)
def test_a_total_that_fits_is_exact_although_its_parts_wrap(bits, seed):
    rng, form = (
        np.random.default_rng(seed),
        Format({("", str(i)): Field((5,), b, 1.0) for i, b in enumerate(bits)}),
    )
    wanted = {
        key: rng.integers(-1, 1, 5) * 2 ** min(f.bits - 1, 50) for key, f in form.fields.items()
    }
    mask = rng.integers(0, 2**64, form.length, "u8")
    parts = [form.unpack(form.pack(each)) for each in (form.encode(wanted) + mask, -mask)]
    np.testing.assert_equal(form.decode(parts[0] + parts[1]), wanted)
    assert form.size == sum(-(-5 * b // 8) for b in bits)


@pytest.mark.parametrize("kind", ["signals", "tables", "several labels"])
def test_the_totals_are_those_of_a_plain_run(kind):
    if kind == "tables":
        jobs = np.resize(["farmer", "driver", "clerk"], 60)
        data = wards(a=ward(0, job=jobs), b=ward(1, job=jobs[::-1]), c=ward(2, pulse=np.arange(60)))
    else:
        several = (
            {"label": np.random.default_rng(0).random((45, 3)) < 0.5} if kind != "signals" else {}
        )
        data = write_signals(Path("data"), 3, gyro=None, **several)
    plain, masked = (
        run(data, rounds=0, min_class_size=1, secure_sum=each) for each in (False, True)
    )
    totals = totals_of(masked)
    for name in plain.state.schema_.modalities:
        first, *others = (
            SummedSites.of(Sums.received(member.contributions[name], plain.state.schema_))
            for member in plain.state.members.values()
        )
        ours, theirs = summed(masked, name), sum(others, first)
        scales = totals.schema.moments[name], plain.state.schema_.moments[name]
        assert scales[0].mean == pytest.approx(scales[1].mean, rel=1e-4, abs=1e-5)
        assert scales[0].variance == pytest.approx(scales[1].variance, rel=1e-3)
        assert ours.counts.tolist() == theirs.counts.tolist()
        assert ours.degrees_of_freedom == theirs.degrees_of_freedom
        assert ours.class_means()[0] == pytest.approx(theirs.class_means()[0], abs=2e-3)
        # The plain scatter is rounded too, to 6 bits.
        assert np.abs(ours.scatter - theirs.scatter).max() < 0.05 * theirs.scatter.max()
        assert np.trace(ours.products) == pytest.approx(np.trace(theirs.products), rel=0.01)
    assert masked.summary["accuracy"] == pytest.approx(plain.summary["accuracy"], abs=0.08)
    assert masked.summary["privacy"]["secure_sum"] and masked.summary["privacy"]["epsilon"] is None


def test_the_coordinator_hears_no_number_of_any_one_site(signals):
    heard = []
    done = run(
        signals, rounds=0, secure_sum=True, sites=4, owners=deployed(signals), grid=listening(heard)
    )
    kinds = {type(reply).__name__ for _, reply in heard}
    assert kinds == {
        "Description",
        "Keys",
        "Shares",
        "Summand",
        "Confirmation",
        "Reveal",
        "Scores",
        "Closed",
    }
    for _, reply in heard:
        if isinstance(reply, protocol.Scores | protocol.Closed):
            assert reply == type(reply)()
    described = next(reply.profile for _, reply in heard if isinstance(reply, protocol.Description))
    assert not (described.n_train or described.n_test or described.moments or described.wild)
    vectors = [reply.vector for _, reply in heard if isinstance(reply, protocol.Summand)]
    for vector in (each for each in vectors if len(each) > 4000):
        assert stats.chisquare(np.bincount(np.frombuffer(vector, "u1"))).pvalue > 1e-7
    total = done.state.sums.totals[3].vector
    assert stats.chisquare(np.bincount(np.frombuffer(total, "u1"))).pvalue < 1e-7
    assert done.summary["accuracy"] > 0.9 and np.sum(done.summary["confusion"]) == 36
    assert {site["accuracy"] for site in done.summary["sites"].values()} == {None}
    assert "Only each site knows" in (done.out / "report.html").read_text()


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
def test_a_third_of_the_sites_may_die_at_any_step(step):
    data = write_signals(Path("data"), 6, n=15, gyro=None)
    done = run(data, rounds=0, secure_sum=True, deadline=0.01, grid=dying(step, 2, [1, 4]))
    added = 6 if step in STEPS[3:] else 4
    assert summed(done, "acc").counts.tolist() == [4 * added] * 3
    assert done.summary["privacy"]["contributors"] == 4 and done.summary["accuracy"] > 0.8
    assert [note["site"] for note in done.summary["notes"]] == ["s1", "s4"]


def test_more_deaths_stop_the_run_and_a_resume_gets_the_same_bytes(signals):
    first, second = [], []
    settings = {"rounds": 0, "secure_sum": True, "epsilon": 5, "deadline": 0.01, "out": "out"}
    with pytest.raises(RunError, match="the sum needs 3"):
        run(signals, grid=listening(first, dying(protocol.Compute, 2, [0, 1])), **settings)
    done = run(signals, grid=listening(second), resume=True, **settings)
    before, after = (
        [r.vector for q, r in heard if isinstance(q, protocol.Compute) and q.stage == 2]
        for heard in (first, second)
    )
    assert len(set(before)) == 2 and set(before) < set(after)
    assert done.summary["privacy"]["contributors"] == 4 and done.summary["privacy"]["epsilon"] <= 5
    assert done.bytes("up") == done.summary["bytes_up"]


def test_late_and_unlabelled_sites_get_the_model_and_add_nothing(signals):
    write_site(signals / "s4.npz", 4, label=None)
    settings = {"rounds": 0, "secure_sum": True, "deadline": 0.01, "wait": 0.01, "out": "out"}

    def without_one(nodes):
        return meddling(lambda _, answer: answer())(dict(list(nodes.items())[1:]))

    first = run(signals, grid=without_one, **settings)
    totals = first.state.sums.totals
    done = run(signals, resume=True, **settings)
    assert done.state.sums.totals == totals and done.summary["privacy"]["contributors"] == 3
    assert done.summary["sites"]["s0"]["accuracy"] > 0.8
    assert fedsift.load("out/sites/s4/model").predict(signals / "s0.npz").labels[:3] == [
        "rest",
        "run",
        "walk",
    ]


def test_a_modality_of_too_few_sites_and_a_private_one_are_in_no_total(signals):
    write_site(signals / "s0.npz", 0, lab=np.eye(45, 2))
    done = run(signals, rounds=0, secure_sum=True, owners=[{"private": "gyro"}])
    assert not is_in_any_total(done, "lab")
    assert [summed(done, name).counts.sum() for name in ("acc", "gyro")] == [144, 108]
    assert fedsift.load(done.out / "sites/s0/model").modalities == ["acc", "gyro", "lab"]


def test_a_site_in_other_units_does_not_bend_the_frame(signals):
    arrays = dict(np.load(signals / "s0.npz"))
    write_site(signals / "s0.npz", 0, acc=1000 * arrays["acc"])
    done = run(signals, rounds=0, secure_sum=True)
    assert (
        totals_of(done).schema.moments["acc"].variance.max() < 5 and done.summary["accuracy"] > 0.9
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "fedavg"}, "not sums"),
        ({"rounds": 2}, "not sums"),
        ({"encoder": "cnn"}, "not sums"),
        ({"owners": [{"min-sites": 5}] * 2}, "would hide too little"),
        ({"delta": 1e-6}, "Set epsilon too"),
    ],
)
def test_what_cannot_be_hidden_is_refused(signals, settings, message):
    with pytest.raises(UserError, match=message):
        run(signals, **{"rounds": 0, "secure_sum": True} | settings)


# ---- Against a coordinator that cheats ----

RUN, FORM = "0" * 16, Format({("m", "x"): Field((4,), 32)})
SUM = SecureSum()
HEAD = {"run": RUN, "stage": 0}


class Table:
    """Four sites with real keys, and the coordinator's part left to the test."""

    def __init__(self, listed=()):
        provision(Path("keys"), "localhost", None, list("abcd"), [])
        self.keys = Roster.read(Path("keys/coordinator/roster.json")).roll().credentials
        self.sites = [self.site(name, "keys", listed) for name in "abcd"]
        self.peers = [
            self.peer(name, site, self.keys) for name, site in zip("abcd", self.sites, strict=True)
        ]

    def site(self, name, keys, listed=()):
        store, policy = Store(Path(keys, name), RUN), Policy(peers=",".join(listed))
        return Participant(name, store, policy, Path(keys, "sites", name), ["m"])

    def peer(self, name, site, keys):
        advert = SUM.answer(site, protocol.Advertise(**HEAD)).advert
        return Peer(name=name, advert=advert, credential=keys[name])

    def share(self, peers=None, threshold=3):
        request = protocol.Share(**HEAD, peers=peers or self.peers, threshold=threshold)
        self.envelopes = [SUM.answer(site, request).envelopes for site in self.sites]

    def add(self, at, senders=range(4), basis=b""):
        inbox = [
            sent[at] if sender in senders else b"" for sender, sent in enumerate(self.envelopes)
        ]
        query = Query("x", 0, FORM, 1, basis)
        return SUM.send(self.sites[at], query, lambda *_: np.ones(4, "u8"), inbox).tolist()

    def confirm(self, at, survivors):
        return at, SUM.answer(
            self.sites[at], protocol.Confirm(**HEAD, survivors=survivors)
        ).signature


def test_a_site_knows_an_invented_peer():
    table = Table()
    provision(Path("fake"), "localhost", None, ["d"], [])
    keys = Roster.read(Path("fake/coordinator/roster.json")).roll().credentials
    fake, (*others, real) = table.peer("d", table.site("d", "fake"), keys), table.peers
    for last, message in [
        (fake, "authority has not signed"),
        (fake.but(credential=real.credential), "are not its"),
        (real.but(credential=None), "gave no key"),
        (others[1], "twice"),
    ]:
        with pytest.raises(UserError, match=message):
            table.share([*others, last])
    for peers, threshold in [(others[:2], 2), (table.peers, 2)]:
        with pytest.raises(UserError, match="fewer sites than its owner allows"):
            table.share(peers, threshold)
    only = [fingerprint(table.keys[name].key) for name in "bc"]
    with pytest.raises(UserError, match=r"peer 'd'.* is not among"):
        SUM.answer(
            table.site("a", "keys", only), protocol.Share(**HEAD, peers=table.peers, threshold=3)
        )
    table.share()


def test_a_site_answers_each_step_once_and_only_with_enough_peers():
    table = Table()
    table.share()
    with pytest.raises(UserError, match="fewer sites"):
        table.add(0, senders=[0, 1])
    assert table.add(0) == table.add(0)
    with pytest.raises(UserError, match="again, on other terms"):
        table.add(0, senders=[0, 1, 2])
    with pytest.raises(UserError, match="fewer sites"):
        table.confirm(0, [0, 1])
    table.confirm(0, [0, 1, 2])
    with pytest.raises(UserError, match="again, on other terms"):
        table.confirm(0, [0, 1, 2, 3])


@pytest.mark.parametrize("lie", ["survivors", "totals"])
def test_sites_that_were_told_different_things_reveal_nothing(lie):
    """Or one half would give up a site's own mask, and the other its pairs'."""
    table = Table()
    table.share()
    signed = []
    for at in range(4):
        table.add(at, basis=b"other" * (lie == "totals" and at < 2))
        signed.append(
            table.confirm(at, [0, 1, 2] if lie == "survivors" and at < 2 else [0, 1, 2, 3])
        )
    for site in table.sites:
        with pytest.raises(UserError, match="Too few peers have signed"):
            SUM.answer(site, protocol.Unmask(**HEAD, signatures=signed + signed))


def test_a_guarded_run_cannot_be_turned_into_a_plain_one(signals):
    from flwr.app import Context, RecordDict

    from client_app.app import _answer

    owners = deployed(signals)
    state = run(signals, rounds=0, secure_sum=True, sites=4, owners=owners).state
    sign = protocol.Sign(run=state.run, schema_=state.schema_, modalities=["acc"], room=10**6)
    with pytest.raises(UserError, match="terms rule out"):
        _answer(protocol.Sign, sign.pack(), Context(0, 0, owners[0], RecordDict(), {}))


def test_sites_that_hold_a_modality_back_do_not_count_towards_its_peers(signals):
    for index in range(3):
        write_site(signals / f"s{index}.npz", index, lab=np.eye(45, 2))
    done = run(signals, rounds=0, secure_sum=True, owners=[{"min-sites": 4}] * 2)
    assert is_in_any_total(done, "acc") and not is_in_any_total(done, "lab")


def test_limits_and_the_owners_settings_hold_in_a_sum(signals, monkeypatch):
    settings = {"rounds": 0, "secure_sum": True, "deadline": 0.01, "wait": 0.01}
    done = run(signals, owners=[{"budget-up": "20kB"}], **settings)
    assert done.summary["sites"]["s0"]["bytes_up"] <= 20_000
    assert done.summary["privacy"]["contributors"] == 3
    with pytest.raises(UserError, match="`peers` needs the site's key"):
        run(signals, owners=[{"peers": "0" * 32}], **settings)
    monkeypatch.setattr(limits, "SUMMED_SITES", 3)
    with pytest.raises(UserError, match="takes up to 3 sites"):
        run(signals, **settings)
