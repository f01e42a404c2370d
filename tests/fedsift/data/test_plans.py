"""The layouts that people have: what is decided of them, what is shown, and what stops a run."""

import wave
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedsift
from fedsift.config.settings import Settings
from fedsift.data.federation import forget, open_federation
from fedsift.errors import UserError
from fedsift.storage.models import open_model
from tests.support.data import picture
from tests.support.runs import cli, deployed, run
from tests.support.sheets import read, review, save, ward, wards


def sites(data, **settings):
    forget()
    federation = open_federation(Settings(data=data, **settings))
    return {name: federation.samples(name) for name in federation.names}


def pictures(paths):
    rng = np.random.default_rng(0)
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(rng, 0, side=8).save(path)


def swing(rows, hertz=2, seed=0, **more):
    """Three axes at 50 Hz."""
    rng, time = np.random.default_rng(seed), np.arange(rows) / 50
    axes = np.sin(2 * np.pi * hertz * time[:, None] + [0, 1, 2]) + rng.normal(0, 0.1, (rows, 3))
    columns = dict(zip(["acc_x", "acc_y", "acc_z"], axes.round(3).T, strict=True))
    return pd.DataFrame({"time (s)": time} | columns | more)


def cohort(seed, n=300):
    """Sorted by outcome and then by weight, as a query's result often is."""
    return ward(seed, n).drop(columns="split").sort_values(["label", "weight"])


# ---- Tables ----


def test_check_shows_the_plan_first_with_reasons_and_settings(capsys):
    table = ward(0, mrn=np.arange(60) + 10**6, seen="2030-01-02").rename(columns={"label": "dx"})
    out = cli(capsys, "check", wards(a=table), "--set", "label-column=dx")[1]
    plan = [" ".join(line.split()) for line in out.split("\n\n")[0].splitlines()]
    assert plan[0] == "A site is each entry of wards."
    assert "the label dx a setting names it label-column" in plan
    assert "input, as numbers lactate, weight it holds numbers ignore, categories" in plan
    assert "left out mrn it looks like an identifier numbers=mrn" in plan


@pytest.mark.parametrize("layout", ["data/{}/cohort.csv", "data/{}.csv", "data/{}/Export 3.tsv"])
def test_a_sorted_table_under_any_name_has_a_sample_in_each_row(layout):
    for seed, name in enumerate(["north", "south"]):
        save(layout.format(name), cohort(seed))
    assert {name: len(site) for name, site in sites("data").items()} == {"north": 300, "south": 300}


def test_numbered_columns_without_a_clock_need_a_setting():
    noise = np.random.default_rng(0).normal(size=(600, 3))
    table = pd.DataFrame(noise, columns=["v1", "v2", "v3"]).assign(label=np.arange(600) // 300)
    save("site/data.csv", table)
    with pytest.raises(UserError, match="Set sample=row or sample=window"):
        read("site")
    assert (len(read("site", sample="row")), len(read("site", sample="window"))) == (600, 6)


def test_one_table_with_a_column_of_sites_is_the_same_as_a_table_for_each():
    parts = {"north": ward(0), "south": ward(1)}
    save("all.csv", pd.concat([part.assign(Centre=name) for name, part in parts.items()]))
    split, apart = sites("all.csv", site_column="centre"), sites(wards(**parts))
    for name, site in apart.items():
        assert split[name].labels == site.labels
        assert split[name].columns["table"].values.tolist() == site.columns["table"].values.tolist()
    with pytest.raises(UserError, match="Did you mean 'centre'"):
        sites("all.csv", site_column="center")


def test_a_site_in_two_spellings_or_none_is_refused():
    for odd, message in (("North", "Use one spelling"), ("", "Name its site")):
        save("all.csv", ward(0, centre=["north"] * 59 + [odd]))
        with pytest.raises(UserError, match=f"row 61: .*{message}"):
            sites("all.csv", site_column="centre")


def test_tables_named_train_and_test_are_one_sites_split():
    save("site/train.csv", cohort(0))
    save("site/test.csv", cohort(1, 40))
    assert read("site").test.tolist() == [False] * 300 + [True] * 40


def test_a_column_for_each_class_is_no_input():
    kinds = np.random.default_rng(0).integers(0, 3, 60)
    flags = dict(zip(["healthy", "viral", "bacterial"], np.eye(3, dtype=int)[kinds].T, strict=True))
    data = wards(a=ward(0, **flags).drop(columns="label"))
    assert "bacterial,healthy add up to one" in review(data, label_column="viral")[0]
    site = sites(data, class_columns="healthy,viral,bacterial")["a"]
    assert site.labels == [([*flags][kind],) for kind in kinds]
    assert site.columns["table"].channels == ["lactate", "weight"]


@pytest.mark.parametrize("codes", [["False", "True"], ["no", "yes"], ["1", "2"]])
def test_labels_that_a_site_codes_otherwise_stop_a_run(codes):
    rows = np.arange(60) % 2
    data = wards(
        a=ward(0, label=rows), b=ward(1, label=rows), c=ward(2, label=np.take(codes, rows))
    )
    with pytest.raises(UserError, match="accept=labels"):
        fedsift.run(data)
    with pytest.raises(UserError, match="accept=labels"):
        run(data, owners=deployed(data), sites=3)
    assert not review(data, accept="labels")[0]


def test_sites_with_only_some_of_the_classes_are_not_stopped():
    every, some = np.resize(["a", "b", "c"], 60), np.resize(["a", "b"], 60)
    assert not review(wards(a=ward(0, label=every), b=ward(1, label=some)))[0]


def test_a_coarse_measurement_that_parts_a_few_samples_is_not_taken_for_the_label():
    rounded = np.arange(60) % 2 * (4 + np.arange(60) % 9) / 100
    assert not review(wards(a=ward(0, share=rounded)))[0]


def test_sites_of_one_class_each_are_doubted():
    data = wards(a=ward(0, label="control"), b=ward(1, label="case"))
    assert "No site" in review(data)[1]


def test_a_patient_with_several_rows_stops_a_run_until_it_is_the_group():
    data = wards(a=ward(0, patient_id=np.arange(60) // 3 + 1000))
    assert "group-column=patient_id" in review(data)[0]
    assert not review(data, group_column="patient_id", ignore="split")[0]
    assert "its group is trained on too" in review(wards(a=ward(0, group=np.arange(60) % 20)))[0]


@pytest.mark.parametrize("name", ["SEQN", "mouse"])
def test_visits_of_one_patient_are_told_by_their_likeness(name):
    visits = cohort(0, 100).loc[lambda table: table.index.repeat(4)]
    visits[["lactate", "weight"]] += np.random.default_rng(0).normal(0, 0.03, (400, 2))
    save("data/a/visits.csv", visits.assign(**{name: visits.index}))
    assert f"group-column={name.lower()}" in review("data")[0]
    assert len(set(sites("data", group_column=name)["a"].groups)) == 100
    assert len(sites("data", ignore=name)["a"]) == 400


def test_a_trials_arms_are_not_taken_for_patients():
    data = wards(a=ward(0, 90, Group=["placebo", "low", "high"] * 30).drop(columns="split"))
    assert "categories=group" in review(data)[0]
    site = sites(data, categories="group")["a"]
    assert site.groups is None and "group == low" in site.columns["table"].channels


def test_a_split_under_another_name_is_no_input():
    site = read(save("site/samples.csv", ward(0).rename(columns={"split": "subset"})).parent)
    assert site.test.sum() == 18 and site.columns["table"].channels == ["lactate", "weight"]


def test_a_copy_of_a_rare_label_or_of_one_class_stops_a_run():
    rare = np.arange(400) < 5
    assert "'died' gives" in review(wards(a=ward(0, 400, label=rare, died=rare * 1)))[0]
    three = np.arange(60) % 3
    assert "'died' gives" in review(wards(a=ward(0, label=three, died=(three == 2) * 1)))[0]
    np.savez("a.npz", x=np.random.default_rng(0).random((60, 2)), y=np.eye(3)[three], label=three)
    assert "ignore=y" in review("a.npz")[0]


def test_the_splits_of_several_sites_in_one_folder_are_not_pooled():
    for name in ("north_train", "north_test", "south_train", "south_test"):
        save(f"data/{name}.csv", cohort(0, 40))
    assert "a folder of its own" in review("data")[0]


# ---- Files that are a sample each ----


def test_a_sheet_in_each_split_gives_the_labels():
    for site in ("north", "south"):
        for split in ("train", "test"):
            names = [f"{site}{split}{index}.png" for index in range(4)]
            pictures(f"data/{site}/{split}/{name}" for name in names)
            sheet = {"filename": names, "clear": [1, 0] * 2, "rash": [0, 1] * 2}
            save(f"data/{site}/{split}/_classes.csv", sheet)
    north, _ = sites("data").values()
    assert north.labels == [("clear",), ("rash",)] * 4
    assert north.test.tolist() == [False] * 4 + [True] * 4


@pytest.mark.parametrize(
    "name",
    [
        lambda patient, cut: f"patient{patient:03}_slice{cut}",
        lambda patient, cut: f"IM-{patient:04}-{cut:04}",
        lambda patient, cut: f"{3 * patient + cut:05}_{'abcdefgh'[patient]}ith",
        lambda patient, cut: f"{patient:03}{'abc'[cut]}",
        lambda patient, cut: f"img{patient}{['', '_flip', '_rot_90'][cut]}",
    ],
)
def test_a_patient_in_files_names_stops_a_run_until_it_is_the_group(name):
    pictures(f"data/a/{'xy'[p % 2]}/{name(p, cut)}.png" for p, cut in np.ndindex(8, 3))
    stop = review("data")[0]
    pattern = stop.split("file-names=")[1].split(";")[0]
    assert len(set(sites("data", file_names=pattern)["a"].groups)) == 8
    assert not review("data", file_names=pattern)[0] and not review("data", file_names="*")[0]


def test_a_patients_folder_in_a_listing_is_the_group():
    paths = [f"img/patient{p}/study{study}/view.png" for p, study in np.ndindex(4, 2)]
    pictures(f"site/{path}" for path in paths)
    save("site/train.csv", {"path": paths, "label": list("aabbaabb")})
    assert read("site").groups == [f"patient{row // 2}" for row in range(8)]


def test_sounds_in_class_folders():
    for label, take in np.ndindex(2, 3):
        Path(f"site/{label}").mkdir(parents=True, exist_ok=True)
        with wave.open(f"site/{label}/{take}.wav", "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(np.full(800, 3 * label + take, "<i2"))
    samples = read("site")
    assert samples.columns["audio"].kind == "audio" and samples.classes == ["0", "1"]


@pytest.mark.parametrize("is_listed", [False, True])
def test_short_recordings_are_a_sample_each_and_one_alone_is_answered(narrow, is_listed):
    for site in range(2):
        rows = []
        for (label, hertz), take in zip([("circle", 1), ("zigzag", 6)] * 8, range(16), strict=True):
            save(f"data/s{site}/{label}/take{take}.csv", swing(100, hertz, 20 * site + take))
            rows.append({"file": f"{label}/take{take}.csv", "label": label})
        if is_listed:
            save(f"data/s{site}/samples.csv", rows)
    assert len(sites("data")["s0"]) == 16
    model = fedsift.load(run("data", rounds=0).out / "sites/s0/model")
    assert model.predict(save("new.csv", swing(100, 6, 99))).labels == ["zigzag"]


# ---- Recordings ----


def test_a_model_stores_its_plan_and_predicts_by_it_whatever_the_labels(narrow):
    day = pd.concat([swing(640, 1, label="walk"), swing(640, 6, label="run")], ignore_index=True)
    day["time (s)"] = np.arange(1280) / 50
    save("data/a/day.txt", day.assign(battery="full"), sep=";")
    folder = run("data", rounds=0).out / "sites/a/model"
    plan = open_model(folder).plan
    assert (plan.sample, plan.column("clock")) == ("window", "time (s)")
    assert plan.columns("channel") == ["acc_x", "acc_y", "acc_z"]
    day.loc[[0, 300], "label"] = "WALK", "wlak"
    labels = fedsift.load(folder).predict(save("new.csv", day)).labels
    assert labels[:9] == ["walk"] * 9 and labels[-9:] == ["run"] * 9


def test_a_file_for_each_part_of_the_body_makes_one_sample():
    for part, size in (("Hip", 1), ("Shin", 4)):
        frame = swing(640, label="walk", PacketCounter=np.arange(640))
        frame[["acc_x", "acc_y", "acc_z"]] *= size
        kept = np.random.default_rng(0).random(640) < (0.9 if part == "Shin" else 1)
        save(f"data/a/{part}_trial1.csv", frame[kept])
    assert "file-names={sensor}_*" in review("data")[0]
    columns = read("data/a", file_names="{sensor}_*").columns
    assert list(columns) == ["hip_acc", "shin_acc"]
    assert np.median(columns["shin_acc"].values / (columns["hip_acc"].values + 1e-9)) == (
        pytest.approx(4, abs=0.01)
    )


@pytest.mark.parametrize("in_turns", [True, False])
def test_long_form_is_the_same_as_wide(in_turns):
    wide = swing(640, label="walk").rename(columns={"acc_x": "pulse", "acc_y": "skin"})
    wide = wide.drop(columns="acc_z")
    long = wide.melt(["time (s)", "label"], var_name="sensor")
    save("long/log.csv", long.sort_values("time (s)", kind="stable") if in_turns else long)
    for name, column in read(save("wide/log.csv", wide).parent).columns.items():
        assert read("long").columns[name].values.tolist() == column.values.tolist()
    assert "sensor-column=sensor" in review("long", ignore="sensor")[0]


@pytest.mark.parametrize(
    "spans", [{"start": [0, 8], "end": [4, 12]}, {"onset (ms)": [0, 8000], "duration (s)": 4}]
)
def test_labels_with_a_start_and_an_end(spans):
    save("site/day.csv", swing(600))
    save("site/day_labels.csv", spans | {"label": ["sit", "walk"]})
    assert read("site", window=100, stride=100).labels == (
        [("sit",)] * 2 + [()] * 2 + [("walk",)] * 2
    )


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%d/%m/%Y %T"])
def test_a_diary_in_local_time_is_joined_once_its_zone_is_named(spelling):
    times = pd.date_range("2030-03-04 09:00", periods=600, freq="20ms")
    sensor = swing(600).drop(columns="time (s)").assign(timestamp=times.as_unit("ms").asi8)
    save("site/day_acc.csv", sensor)
    local = (times[::300] + pd.Timedelta(hours=1)).strftime(spelling)
    save("site/day_labels.csv", {"time": local, "label": ["sit", "walk"]})
    with pytest.raises(UserError, match="Set time-zone"):
        read("site")
    labels = read("site", time_zone="Europe/Paris", window=100, stride=100).labels
    assert labels == [("sit",)] * 3 + [("walk",)] * 3


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ({"end (s)": [6, 12]}, "when its labels start"),
        ({"start": ["00:00", "00:06"], "end": ["00:06", "00:12"]}, "another unit"),
    ],
)
def test_labels_whose_times_are_unclear_are_refused(spans, message):
    save("site/day.csv", swing(600))
    save("site/day_labels.csv", spans | {"label": ["sit", "walk"]})
    with pytest.raises(UserError, match=message):
        read("site")


def test_recordings_whose_label_is_the_patients_own_need_a_group():
    takes = [swing(640, seed=p, label="xy"[p % 2]) for p in range(4)]
    for patient, take in enumerate(takes):
        save(f"files/a/sub{patient}.csv", take)
    assert "file-names={group}" in review("files")[0]
    save("column/a/all.csv", pd.concat(take.assign(subject=p) for p, take in enumerate(takes)))
    assert "group-column=subject" in review("column")[0]
