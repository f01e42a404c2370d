"""Differential privacy: the accounts, the sensitivity of every sum, and the owner's limit."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsift
from client_app.home import deployed_home
from client_app.site import Site
from fedsift import protocol
from fedsift.common import files
from fedsift.config.policy import Policy
from fedsift.config.settings import Settings
from fedsift.data.federation import reading_of
from fedsift.data.reading.sites import read_site
from fedsift.errors import RunError, UserError
from fedsift.privacy import accounting, noise
from fedsift.privacy.noise import discrete_gaussian
from fedsift.storage.store import Store
from strategies.aggregation import aggregator_for
from strategies.aggregation.gaussian import sensitivity
from tests.support.data import CLASSES, write_images, write_signals, write_site
from tests.support.runs import TINY, cli, deployed, meddling, run
from tests.support.secure import listening, totals_of
from tests.support.sheets import save, ward, wards
from tests.support.visits import Fleet

LISTED = ", ".join(CLASSES)


@pytest.mark.parametrize("delta", [1e-3, 1e-5, 1e-9])
@pytest.mark.parametrize("epsilon", [0.05, 1, 3, 50])
def test_the_accounts_agree_with_opendp(epsilon, delta):
    import opendp.prelude as dp

    dp.enable_features("contrib")
    rho, space = (
        accounting.rho_of(epsilon, delta),
        (dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="f64")),
    )
    parts = [
        dp.m.make_gaussian(*space, accounting.sigma_of(rho * share, 7)) for share in (0.3, 0.7)
    ]
    theirs = dp.c.make_zCDP_to_approxDP(dp.c.make_composition(parts)).map(7.0).epsilon(delta)
    assert theirs == pytest.approx(epsilon, rel=1e-4) and theirs <= epsilon


def extreme(rng, shape):
    kind = rng.integers(4)
    values = rng.normal(size=shape) * [1, 40, 1e30, 1e-30][kind]
    return np.where(rng.random(shape) < 0.1, np.nan, values).astype("f4")


@pytest.fixture(scope="module", params=["samples", "groups", "several labels", "words"])
def neighbours(request, tmp_path_factory):
    """A finished run, and a way to write one of its sites with one more unit."""
    root, kind = tmp_path_factory.mktemp("neighbours"), request.param

    def write(folder, seed, more=None):
        rng = np.random.default_rng(seed)
        count = 0 if more is None else 1 if kind != "groups" else int(more.integers(1, 30))
        if kind == "words":
            table = ward(seed, job=rng.choice(["farmer", "driver", "clerk"], 60))
            odd = table.iloc[:count].assign(job="submariner", age=1e30, label="stable")
            odd = odd.assign(age=more.choice([1e30, -9999, 55, np.nan])) if count else odd
            save(str(folder / f"s{seed}/samples.csv"), pd.concat([odd, table]))
            return folder / f"s{seed}"
        write_site(
            path := folder / f"s{seed}.npz", seed, n=60, gyro=None, lab=rng.normal(size=(60, 3))
        )
        arrays = dict(np.load(path))
        arrays |= {"group": np.arange(60) // 3} if kind == "groups" else {}
        arrays |= {"label": rng.random((60, 3)) < 0.5} if kind == "several labels" else {}
        if count:
            added = {m: extreme(more, (count, *arrays[m].shape[1:])) for m in ("acc", "lab")}
            added |= {
                "label": more.choice(arrays["label"], count),
                "group": np.full(count, more.integers(99, 999)),
            }
            arrays = {name: np.concatenate([added[name], each]) for name, each in arrays.items()}
        np.savez(path, **arrays)
        return path

    for seed in range(3):
        write(root / "data", seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDSIFT_CACHE", str(root / "cache"))
        done = run(root / "data", rounds=0, epsilon=500, out=str(root / "out"))
    return done, lambda more: write(root / ("one" if more is None else "other"), 0, more)


@given(seed=st.integers(0, 10**6))
@settings(max_examples=12)
def test_no_unit_moves_a_sum_by_more_than_its_sensitivity(neighbours, seed):
    """From the files on: through reading and the split, and in every stage."""
    done, write = neighbours
    terms, moved = done.state.terms, 0
    paths = write(None), write(np.random.default_rng(seed))
    with tempfile.TemporaryDirectory() as folder:
        homes = [
            deployed_home(
                {"data": path, "name": "s0", "store": f"{folder}/{index}", "epsilon": 500}
            )
            for index, path in enumerate(paths)
        ]
        terms = terms.but(reading=terms.reading.but(seed=seed))
        both = [Site(home, Store(home.store, "0" * 16), terms) for home in homes]
        for stage in range(len(done.state.sums.totals)):
            totals = totals_of(done, stage)
            form = totals.query().format
            if not form.fields:
                continue
            one, other = (form.encode(site.summands.arrays(totals)) for site in both)
            distance = np.linalg.norm((one - other).view("i8")) / sensitivity(form)
            assert distance <= 1
            moved = max(moved, distance)
    assert moved > 0.3


@pytest.mark.parametrize("masked", [False, True])
def test_each_total_holds_the_noise_that_was_accounted_for(masked, monkeypatch):
    monkeypatch.setattr(noise, "discrete_gaussian", discrete_gaussian)  # the real one
    data = write_signals(Path("data"), 6, gyro=None)
    first, second = (run(data, rounds=0, epsilon=2, secure_sum=masked) for _ in "12")
    query = totals_of(first, 0).query()
    form = query.format
    one, other = (
        form.decode(form.unpack(each.state.sums.totals[0].vector)) for each in (first, second)
    )
    key = "acc", "values"
    deviation = np.std(one[key] - other[key]) / form.fields[key].step / 2**0.5
    assert deviation / aggregator_for(first.state.terms.privacy).sigma(query) == pytest.approx(
        (6 / 4 if masked else 6) ** 0.5, rel=0.15
    )
    spent = files.read_json(first.out / "sites/s0/privacy.json")
    assert 1.999 < spent["epsilon"] == first.summary["privacy"]["epsilon"] <= 2
    assert "Overlapping windows are separate" in (first.out / "report.html").read_text()


@pytest.mark.usefixtures("narrow")
def test_nothing_leaves_but_the_layout_and_noisy_sums():
    jobs, said = np.resize(["farmer", "farmer", "driver"], 60), []
    odd = ward(1, job=np.r_[jobs[:30], ["submariner"] * 30]).iloc[:55]
    odd.loc[0, "label"] = "gangrene"
    for table in (ward(0, job=jobs), odd):
        heard, data = [], Path(wards(a=table))
        shutil.rmtree("stores", ignore_errors=True)
        owners = deployed(data)
        run(
            data,
            rounds=0,
            epsilon=1,
            classes="septic,stable",
            sites=1,
            owners=owners,
            grid=listening(heard),
        )
        said.append([reply for _, reply in heard])
    assert said[0][0] == said[1][0]
    assert said[0][0].profile.modalities["table"].channels == ["job", "lactate", "weight"]
    assert [type(each).__name__ for each in said[0][1:]] == [
        *["Summand"] * 5,
        "Scores",
        "Closed",
        "Summand",
    ]
    assert len(said[0][1].vector) == len(said[1][1].vector)


def test_sites_learn_each_others_classes_under_noise():
    for index in range(3):
        write_site(Path(f"data/s{index}.npz"), index, n=900, gyro=None)
    summary = run(
        "data", rounds=0, epsilon=3, secure_sum=True, classes_per_site=2, prior="uniform", seed=1
    ).summary
    assert summary["accuracy"] > 0.95 and summary["alone_accuracy"] < 0.75


def test_a_site_that_the_sums_cannot_help_keeps_its_exact_model(signals):
    done = run(signals, rounds=0, epsilon=0.01)
    assert done.summary["accuracy"] >= done.summary["alone_accuracy"] > 0.9
    assert "noise hides it" in done.summary["notes"][0]["note"]


def test_categories_and_images_are_learned_and_groups_are_named(capsys):
    def table(seed):
        jobs = np.random.default_rng(seed).choice(["farmer", "Driver"], 400)
        return pd.DataFrame({"job": jobs, "group": np.arange(400) // 2, "label": jobs == "farmer"})

    done = run(wards(a=table(0), b=table(1)), rounds=0, epsilon=20, accept="job")
    model = fedsift.load(done.out / "model")
    assert model.predict({"table": pd.DataFrame({"job": ["driver", "Farmer"]})}).labels == [
        "False",
        "True",
    ]
    assert b"farmer" not in b"".join(p.read_bytes() for p in done.out.glob("[cm]*") if p.is_file())
    assert done.summary["privacy"]["unit"] == "group"
    images = run(
        write_images(Path("images"), n=20), rounds=0, epsilon=100, embedder=TINY, prior="uniform"
    )
    assert fedsift.load(images.out / "model").predict("images/a").labels.count("blue") == 0


@pytest.mark.usefixtures("narrow")
def test_a_retry_and_a_restart_get_the_same_noise_and_lost_noise_is_not_drawn_again(signals):
    from client_app.app import _sites

    def twice(request, answer):
        first = answer()
        _sites.clear()
        assert not isinstance(request, protocol.Compute) or answer() == first
        if isinstance(request, protocol.Compute) and request.stage == 1:
            next(Path("out/sites/s0").glob("runs/*/noised-reach")).unlink()
            answer()
        return first

    with pytest.raises(UserError, match="must not draw it again"):
        run(signals, rounds=0, epsilon=1, out="out", grid=meddling(twice, only=0))


@pytest.mark.usefixtures("narrow")
def test_the_owners_epsilon_holds_over_all_runs(signals, capsys):
    owners = deployed(signals)
    owners[0] |= {"epsilon": 3}
    settings = {"rounds": 0, "classes": LISTED, "sites": 4, "owners": owners, "wait": 0.01}
    counts = [
        run(signals, epsilon=2, seed=n, **settings).summary["privacy"]["contributors"]
        for n in range(3)
    ]
    assert counts == [4, 4, 3]  # two runs at 2 come to 2.94
    assert "spent epsilon 2.94 of 3" in cli(capsys, "status", "stores/s0")[1]
    (left_out,) = run(signals, **settings).summary["left_out"]
    assert left_out["cause"] == "its owner requires epsilon"
    Path("stores/s0/privacy.json").write_text("{")
    assert list(run(signals, epsilon=0.1, **settings).summary["sites"]) == ["s1", "s2", "s3"]


@pytest.mark.usefixtures("narrow")
def test_an_owner_may_ask_for_more_in_the_middle_of_a_run(signals):
    owners = deployed(signals)
    run(signals, rounds=1, sites=4, owners=owners, out="out")
    logged = [path.read_text() for path in sorted(Path("stores").glob("*/runs/*/sent.jsonl"))]
    strict = [each | {"secure-sum": True} for each in owners]
    with pytest.raises(RunError, match="its owner requires secure-sum"):
        run(signals, rounds=2, sites=4, owners=strict, out="out", resume=True, wait=0.01)
    assert [
        path.read_text() for path in sorted(Path("stores").glob("*/runs/*/sent.jsonl"))
    ] == logged
    with pytest.raises(UserError, match="'epsilon' was 'none'"):
        run(signals, rounds=0, epsilon=1, out="out", resume=True)


def test_a_deployed_study_must_list_its_classes(signals):
    with pytest.raises(UserError, match="List them"):
        run(signals, rounds=0, epsilon=1, sites=4, owners=deployed(signals))


def test_visits_spend_only_on_new_data():
    for index in range(2):
        write_site(Path(f"data/s{index}.npz"), index, n=900, gyro=None, classes=[index, 2])
    fleet = Fleet("data", epsilon=5, classes=LISTED, prior="uniform")

    def spent():
        return files.read_json(fleet.store("s0") / "privacy.json")["epsilon"]

    fleet.visit("s0", "s1", "s0", epsilon=8)
    fleet.visit("s0", epsilon=8, log_contents=True)
    write_site(Path("all.npz"), 9, gyro=None)
    right = fleet.model("s0").predict("all.npz").labels == np.resize(CLASSES, 45)
    assert right.mean() > 0.8  # its own classes are two thirds
    first = spent()
    assert 3.5 < first == fleet.summary["privacy"]["epsilon"] < 4.5
    assert fleet.summary["sites"]["s0"]["n_train"] is fleet.summary["accuracy"] is None
    history = []
    for seed in (0, 5):
        write_site(Path("data/s0.npz"), seed, n=900, gyro=None, classes=[0, 2])
        assert fleet.visit("s0", epsilon=8)[-1].outcome == "served"
        history.append(spent())
    assert first == history[0] < history[1] <= 5
    assert "requires secure-sum" in fleet.visit("s0", secure_sum=True)[-1].text
    with pytest.raises(UserError, match="online together"):
        Fleet("data", out="other", secure_sum=True)


@pytest.mark.parametrize(
    ("cells", "added"),
    [
        ({"dip": ["-", "trace"] * 50}, {"dip": "+"}),
        ({"dip": ["0", "1", "trace", "some", "much"] * 20}, {"dip": "yes"}),
        ({"split": ["train", "val"] * 50}, {"split": "test"}),
    ],
)
def test_one_row_does_not_change_how_the_others_are_read(cells, added):
    table = ward(0, 100, **cells)
    reading = reading_of(Settings(epsilon=1, categories="dip"))
    few, more = (
        read_site(save(f"{len(each)}/samples.csv", each).parent, reading)
        for each in (table, pd.concat([table, table[:1].assign(**added)]))
    )
    wider = more.columns["table"]
    np.testing.assert_equal(few.columns["table"].aligned(wider.shape()).values, wider.values[:100])
    assert few.test.tolist() == more.test[:100].tolist()


@pytest.mark.parametrize(
    "asked", [{"ignore": "patient"}, {"group_column": "visit"}, {"text": "visit"}]
)
def test_a_study_cannot_dissolve_the_owners_groups_or_empty_a_private_table(asked):
    policy = Policy.parse({"group-column": "patient", "private": "table"})
    reading = reading_of(Settings(**asked, **{} if "text" in asked else {"epsilon": 1}))
    with pytest.raises(UserError, match="To agree, set that"):
        policy.applied_to(reading)


@pytest.mark.usefixtures("narrow")
def test_a_site_with_no_listed_class_answers_as_any_other_and_tells_its_owner():
    data, heard = Path(wards(a=ward(0))), []
    settings = {"rounds": 0, "epsilon": 1, "sites": 1, "owners": deployed(data)}
    run(data, classes="gangrene,other", grid=listening(heard), **settings)
    assert [type(reply).__name__ for _, reply in heard[1:]] == [
        *["Summand"] * 5,
        "Scores",
        "Closed",
        "Summand",
    ]
    assert "60 samples are left out" in Path("stores/a/report.html").read_text()
    with pytest.raises(UserError, match="Did you mean 'septic'"):
        run(data, rounds=0, epsilon=1, classes="sceptic,stable")


def test_a_site_refuses_a_schema_that_is_not_the_studys(signals, monkeypatch):
    real = protocol.Compute.pack
    monkeypatch.setattr(
        protocol.Compute,
        "pack",
        lambda r: real(r.but(schema_=r.schema_.but(classes=[*CLASSES, "z"]))),
    )
    with pytest.raises(UserError, match="not those of the study"):
        run(signals, rounds=0, epsilon=1, classes=LISTED)


@pytest.mark.usefixtures("narrow")
def test_under_epsilon_a_private_modality_and_an_unlabelled_site_add_nothing(signals):
    write_site(signals / "s4.npz", 4, label=None)
    done = run(signals, rounds=0, epsilon=1000, owners=[{"private": "gyro"}] * 4)
    scales = totals_of(done)["scales"]
    assert scales["gyro", "values"].max() < 2 < scales["acc", "values"].max()
    assert done.summary["privacy"]["contributors"] == 4 and (done.out / "sites/s4/model").exists()
    assert not (done.out / "sites/s4/privacy.json").exists()
