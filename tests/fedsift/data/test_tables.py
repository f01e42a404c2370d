"""Tables as hospitals export them."""

import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedsift
from fedsift.config.policy import Policy
from fedsift.config.settings import Settings
from fedsift.data.federation import reading_of
from fedsift.errors import UserError
from fedsift.schema import tables
from fedsift.values import Moments
from tests.support.runs import cli, meddling, run
from tests.support.sheets import faults, read, review, save, ward, wards

NAN = np.nan


def table_of(text, **settings):
    samples = read(save("site/samples.csv", text).parent, **settings)
    assert not faults(samples)
    table = samples.columns["table"]
    return dict(zip(table.channels, table.values.T.tolist(), strict=True))


def same(table, expected):
    return list(table) == list(expected) and all(
        table[name] == pytest.approx(values, nan_ok=True) for name, values in expected.items()
    )


def test_words_answers_and_bounds_are_one_table():
    table = table_of(
        "label,sex,rhythm,diabetic,crp\n"
        "a,Female,Sinus,TRUE,<0.5\n"
        "b,M,atrial flutter,no,12\n"
        "a,MALE ,sinus,Yes,≥ 300\n"
        "b,,None,,\n"
    )
    assert same(
        table,
        {
            "crp": [0.5, 12, 300, NAN],
            "diabetic": [1, 0, 1, NAN],
            "rhythm == atrial flutter": [0, 1, 0, 0],
            "rhythm == none": [0, 0, 0, 1],
            "rhythm == sinus": [1, 0, 1, 0],
            "sex == female": [1, 0, 0, NAN],
            "sex == male": [0, 1, 1, NAN],
        },
    )


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (['"1,234.5"', "7.5"], [1234.5, 7.5]),
        (['"1.234,5"', '"7,5"'], [1234.5, 7.5]),
        (["1 234", "1'500"], [1234, 1500]),
        (["−3", "(4)"], [-3, -4]),
        (["#DIV/0!", "1e3"], [NAN, 1000]),
    ],
)
def test_a_number_is_read_in_any_spelling_that_its_column_settles(cells, values):
    assert same(
        table_of(f"label,x,y\na,{cells[0]},1\nb,{cells[1]},2\n"), {"x": values, "y": [1, 2]}
    )


def test_a_declared_code_is_missing_in_its_column_alone():
    text = "label,bmi,children,ward\na,0,0,east\nb,-9.0,2,unk\n9,22,-9,east\n"
    missing = "-9, bmi:0, unk, label:9"
    expected = {"bmi": [NAN, NAN, 22], "children": [0, 2, NAN], "ward == east": [1, NAN, 1]}
    assert same(table_of(text, missing=missing), expected)
    assert read("site", missing=missing).labels == [("a",), ("b",), ()]


def test_only_prose_is_text_unless_a_setting_says_otherwise():
    stories = [f"Seen on day {i} with pain in the left side and no fever" for i in range(30)]
    route = np.resize(["brought in by the ambulance service", "walked in"], 30)
    save("site/samples.csv", ward(0, 30, history=stories, route=route, stage=np.arange(30) % 2))
    assert {m: c.kind for m, c in read("site").columns.items()} == {
        "history": "text",
        "table": "table",
    }
    columns = read("site", text="route", categories="stage").columns
    assert columns["route"].kind == "text"
    assert columns["table"].channels == ["lactate", "stage == 0", "stage == 1", "weight"]


def test_the_label_the_group_and_the_split_may_have_other_names():
    save("site/samples.csv", "Outcome,MRN,Fold,x\nill,p1,Training,1\nwell,p2,VALIDATION,2\n")
    samples = read("site", label_column="dx, outcome", group_column="mrn", split_column="fold")
    assert (samples.labels, samples.groups) == ([("ill",), ("well",)], ["p1", "p2"])
    assert samples.test.tolist() == [False, True] and samples.columns["table"].channels == ["x"]


def test_a_workbook_reads_as_its_csv_does(tmp_path):
    table = ward(0, 12, smoker=np.resize([True, False], 12), unit=np.resize(["ICU", "er"], 12))
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Export")
    for row in [["Admissions"], [], list(table), *table.to_numpy().tolist()]:
        sheet.append(row)
    (tmp_path / "book").mkdir()
    book.save("book/Samples.XLSX")
    samples, plain = read("book"), read(save("plain/samples.csv", table).parent)
    assert (samples.labels, samples.digests) == (plain.labels, plain.digests)
    assert samples.where(0).endswith("row 4")
    book.copy_worksheet(sheet)
    book.save("book/Samples.XLSX")
    with pytest.raises(UserError, match="Hide all but one"):
        read("book")


@pytest.mark.parametrize("absent", [False, True])
def test_a_column_may_be_empty_or_absent_at_a_site(absent):
    pulse = np.random.default_rng(0).integers(60, 100, 60)
    data = wards(a=ward(0, pulse=pulse), b=ward(1) if absent else ward(1, pulse=""))
    assert review(data) == (
        "",
        "Column 'pulse' is empty or absent at 'b', and counts as missing there.",
    )
    done = run(data, rounds=0)
    assert done.state.schema_.modalities["table"].channels == ["lactate", "pulse", "weight"]
    assert done.state.schema_.moments["table"].mean[1] == pytest.approx(pulse[:42].mean())
    assert done.summary["accuracy"] > 0.75


def rhythms(seed, spell, kinds=("sinus", "paced", "flutter")):
    """Only the rhythm tells the label."""
    table = ward(seed, 90).drop(columns="lactate")
    table["rhythm"] = np.resize([spell(kind) for kind in kinds], 90)
    return table.assign(label=np.resize([kind == "paced" for kind in kinds], 90).astype(int))


def test_categories_are_matched_across_sites_and_at_prediction():
    data = wards(a=rhythms(0, str.upper), b=rhythms(1, str.title, ("sinus", "paced")))
    done = run(data, rounds=0, accept="rhythm")
    assert done.summary["accuracy"] == 1
    model = fedsift.load(done.out / "sites/b/model")
    rows = pd.DataFrame({"Weight": [70, 80, 75], "Rhythm": ["Flutter", "paced", "asystole"]})
    answers = model.predict({"table": rows})
    assert answers.labels[:2] == ["0", "1"] and "no category 'asystole'" in answers.notes[0]
    assert model.predict(save("new.csv", rows)).probabilities == pytest.approx(
        answers.probabilities
    )


def test_a_table_of_words_needs_no_torch():
    wards(a=rhythms(0, str), b=rhythms(1, str))
    script = "import fedsift, sys; fedsift.run('wards', accept='rhythm')"
    script += "; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_a_column_of_numbers_at_one_site_and_words_at_another_is_refused():
    data = wards(a=ward(0, sex=np.resize([1, 2], 60)), b=ward(1, sex=np.resize(["m", "f"], 60)))
    assert "'sex' is read as numbers at 'a' and categories at 'b'" in review(data)[0]


@given(st.lists(st.sampled_from(["n", "c == x", "c == y", "d == z"]), min_size=1, unique=True))
def test_a_sites_moments_are_laid_over_the_federations_as_its_values_are(channels):
    wanted = ["c == x", "c == y", "d == z", "n"]
    values = np.random.default_rng(0).integers(0, 2, (9, len(channels))).astype("f4")
    moments = Moments(count=9, mean=values.mean(0), variance=values.var(0))
    laid = tables.aligned(values, channels, wanted)
    aligned, known = tables.aligned_moments(moments, channels, wanted), ~np.isnan(laid[0])
    assert aligned.mean[known] == pytest.approx(laid.mean(0)[known])
    assert aligned.variance[known] == pytest.approx(laid.var(0)[known])
    assert known.tolist() == [any(channel[0] == name[0] for channel in channels) for name in wanted]


# ---- What leaves the site ----


def sent_in(data, **settings):
    sent = []

    def keep(_, answer):
        sent.append(answer())
        return sent[-1]

    run(data, grid=meddling(keep), rounds=1, **settings)
    return b"".join(sent)


def test_a_category_that_few_samples_hold_is_never_named():
    job = np.resize(["farmer", "teacher", "driver"], 60).astype(object)
    job[[3, 4]], job[50:] = "senator", "astronaut"  # two training samples, and ten test samples
    sent = sent_in(wards(a=ward(0, job=job), b=ward(1, job=job)))
    assert b"farmer" in sent and b"senator" not in sent and b"astronaut" not in sent
    assert b"senator" in sent_in("wards", min_class_size=1)


def test_a_private_table_names_none_of_its_categories():
    data = wards(a=ward(0, job=np.resize(["farmer", "teacher", "driver"], 60)), b=ward(1))
    assert b"farmer" not in sent_in(data, owners=[{"private": "table"}])


@pytest.mark.parametrize("name", ["label_column", "categories", "folders"])
def test_a_study_cannot_make_classes_or_categories_of_what_the_owner_did_not_name(name):
    asked = reading_of(Settings(**{name: "label"}))
    with pytest.raises(UserError, match="To agree, set that"):
        Policy().applied_to(asked)
    applied = Policy(**{name: "group"}).applied_to(asked)
    assert getattr(applied, name) in ("group", ["group"])


def test_check_lists_each_columns_range_and_missing_rate(capsys):
    table = ward(
        0,
        20,
        pulse=[60, 90, NAN, 75, 90, 60, 75, NAN] * 2 + [60, 75, 75, NAN],
        smoker=["yes", "no"] * 5 + ["no"] * 10,
    )
    status, out, _ = cli(capsys, "check", wards(a=table))
    assert status == 0 and "pulse: 60 to 90; 25 % missing" in out and "smoker: 0 to 1" in out


def test_a_point_marks_thousands_among_decimal_commas_and_is_not_guessed_at_without():
    table = table_of("label;bmi;grams\na;24,5;1.450\nb;27;985\n")
    assert table == {"bmi": [24.5, 27], "grams": [1450, 985]}
    assert table_of("label;x\na;1.250\nb;0.500\n") == {"x": [1.25, 0.5]}
    unclear = read(save("site/samples.csv", "label;grams\na;1.450\nb;985\n").parent)
    assert "'1.450' may mark decimals or thousands" in faults(unclear)[0]


def test_shared_units_bands_and_signs_are_read_for_what_they_are():
    table = table_of("label,age,er,fee,mass\na,<65,+,$9.50,78 kg\nb,>=65,-,NA,80kg\n")
    bands = {"age == <65": [1, 0], "age == >=65": [0, 1], "er == +": [1, 0], "er == -": [0, 1]}
    assert same(table, bands | {"fee": [9.5, NAN], "mass": [78, 80]})
