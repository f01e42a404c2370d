"""Each site form, as people save it."""

from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedsift import limits
from fedsift.config.settings import Settings
from fedsift.data import checks
from fedsift.data.columns import Column, Media
from fedsift.data.federation import open_federation, prepare, reading_of
from fedsift.data.formats.images import read_image
from fedsift.data.reading.signals import read_signal
from fedsift.data.reading.sites import read_site
from fedsift.data.samples import Samples
from fedsift.data.splits import dirichlet_sites, hold_out
from fedsift.errors import UserError
from tests.support.data import picture, write_images, write_site

LISTING = """label,scan,age,note
ill,img/a.png,1.5,"Cough, dry"
well,img/b.png,20,
ill,,,Fever
"""


def read(path, **settings):
    return read_site(path, reading_of(Settings(**settings)))


def content(samples):
    return [*samples.ids], samples.labels, list(samples.columns), samples.digests, samples.problems


def faults(samples):
    return [str(problem) for problem in checks.inspect(samples) if problem.fatal]


@pytest.fixture
def listing(tmp_path):
    (tmp_path / "site" / "img").mkdir(parents=True)
    for label, name in enumerate("ab"):
        picture(np.random.default_rng(0), label).save(tmp_path / "site" / "img" / f"{name}.png")

    def write(text, encoding="utf-8"):
        (tmp_path / "site" / "samples.csv").write_bytes(text.encode(encoding))
        return read(tmp_path / "site")

    return write


def test_a_listing_has_a_modality_per_column(listing):
    columns = listing(LISTING).columns
    assert {name: (c.kind, c.present.tolist()) for name, c in columns.items()} == {
        "scan": ("image", [True, True, False]),
        "table": ("table", [True, True, False]),
        "note": ("text", [True, False, True]),
    }
    assert columns["table"].values[0] == 1.5


@pytest.mark.parametrize(
    "saved",
    [
        LISTING.replace(",", ";").replace("1.5", "1,5").replace("; dry", ", dry"),
        LISTING.replace(",", "\t").replace("\t dry", ", dry"),
        "\ufeff" + LISTING.replace("\n", "\r\n"),
        LISTING.replace("label,scan", " Label , SCAN"),
        LISTING.replace("img/a.png", "IMG\\A.PNG").replace("img/", "img\\"),
        LISTING.replace("\n", "\n\n,,,\n"),
        "Export of 3 May, ward 2\n\n" + LISTING,
        "sep=,\n" + LISTING.replace("\n", ",\n"),
        LISTING.replace("ill,,,", "ill,,N/A,").replace("well,", " well ,"),
    ],
)
def test_a_listing_reads_the_same_however_it_was_saved(listing, saved):
    assert content(listing(saved)) == content(listing(LISTING))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5", '"1,500"', "row 2: in column 'age', the comma in '1,500' may mark"),
        (",20,", ",20 kg,", "row 3: '20 kg' in column 'age' is not a plain number"),
        ("b.png", "c.png", "row 3: 'img/c.png': there is no such file"),
        ('"Cough, dry"', "Cough, dry", "row 2: it has more cells than the header"),
        ("Fever", "", "row 4: the sample has no modality"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named_with_its_row(listing, old, new, message):
    assert any(message in fault for fault in faults(listing(LISTING.replace(old, new))))


def test_signal_files_may_differ_in_length(tmp_path):
    (tmp_path / "a.csv").write_text("time;Y;X\n0;1,5;2\n1;;3\n2;2,5;4\n")
    (tmp_path / "b.csv").write_text("x,y\n" + "1,2\n" * 9)
    np.save(tmp_path / "c.npy", np.arange(5))
    (tmp_path / "samples.csv").write_text("label,ecg,pulse\nu,a.csv,c.npy\nv,b.csv,\n")
    columns = read(tmp_path).columns
    assert columns["ecg"].values[0].tolist() == [[2, 1.5], [3, 2], [4, 2.5]]
    assert columns["ecg"].shape().ragged
    assert columns["pulse"].values[0].shape == (5, 1)


def recording(path, rows=200, clock=lambda row: row / 50, label=lambda row: "ab"[row // 100]):
    path.parent.mkdir(exist_ok=True)
    lines = [f"{clock(r)},{r},{-r},{r / 2 if r % 4 == 0 else ''},{label(r)}" for r in range(rows)]
    path.write_text("\n".join(["time,acc_x,acc_y,hr,label", *lines]))
    return path.parent


def test_recordings_are_cut_within_labels_and_slow_channels_are_filled(tmp_path):
    samples = read(recording(tmp_path / "site" / "day.csv"), window=40, stride=30)
    assert [*samples.ids] == [f"day.csv:{row}" for row in (0, 30, 60, 100, 130, 160)]
    assert samples.columns["acc"].values[3][0].tolist() == [100, -100]
    assert samples.columns["hr"].values[0][:6, 0].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


@pytest.mark.parametrize(
    "spell",
    [
        lambda s: s,
        lambda s: f"2026-01-31 10:{s // 60:02}:{s % 60:02}",
        lambda s: f"31.01.2026 10:{s // 60:02}:{s % 60:02}",
    ],
)
def test_no_window_spans_a_gap_in_time(tmp_path, spell):
    site = recording(tmp_path / "site" / "day.csv", 100, lambda row: spell(row + 600 * (row >= 45)))
    assert read(site, window=40, stride=10).spans[:, 0].tolist() == [0, 45, 55]


@pytest.mark.parametrize("day", ["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y"])
@pytest.mark.parametrize("evening", [1, 12, 31])
def test_midnight_is_no_gap_however_dates_are_spelled(tmp_path, day, evening):
    def spell(row):
        return f"{datetime(2026, 3, evening, 23, 59, 15) + timedelta(seconds=row):{day} %H:%M:%S}"

    site = recording(tmp_path / "site" / "night.csv", 100, spell)
    assert read(site, window=40, stride=20).spans[:, 0].tolist() == [0, 20, 40, 60]


@pytest.mark.parametrize(("window", "stride"), [(20, 10), (20, 3), (10, 10), (8, 13)])
def test_no_training_window_overlaps_a_test_window(tmp_path, window, stride):
    site = recording(tmp_path / "site" / "day.csv")
    samples = prepare(read(site, window=window, stride=stride), "site", 0)
    train, test = (
        {row for start, end in samples.spans[rows] for row in range(start, end)}
        for rows in (samples.train_rows, samples.test_rows)
    )
    assert not train & test
    assert {samples.labels[row] for row in samples.test_rows} == {("a",), ("b",)}
    assert min(test) > 60


def test_recordings_are_found_in_subfolders_and_among_plots(tmp_path):
    for site in "ab":
        (tmp_path / "data" / site).mkdir(parents=True)
        recording(tmp_path / "data" / site / "1.csv")
    recording(tmp_path / "data/b/later/1.csv")
    picture(np.random.default_rng(0), 0).save(tmp_path / "data/a/plot.png")
    sites, notes = open_federation(Settings(data=str(tmp_path / "data"), window=20)).check()
    assert {name.partition(":")[0] for name in sites["b"].ids} == {"1.csv", "later/1.csv"}
    assert any("plot.png: it is not a recording" in str(note) for note in notes)


@pytest.mark.parametrize("header", [",x,y", ",0,1"])
def test_the_index_that_pandas_writes_is_no_channel(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\n0,5,6\n1,7,8\n2,9,9\n")
    assert read_signal(tmp_path / "a.csv", reading_of(Settings()))[0].tolist() == [
        [5, 6],
        [7, 8],
        [9, 9],
    ]


def pooled(labels, groups=None):
    table = Column.of_array(np.arange(len(labels))[:, None])
    ids = [str(row) for row in range(len(labels))]
    return Samples("pool", ids, [(str(label),) for label in labels], {"t": table}, groups=groups)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(0, 99))
def test_a_stratified_split_leaves_every_class_something_to_train_on(labels, seed):
    samples = hold_out(pooled(labels), np.random.default_rng(seed))
    for label in set(labels):
        side = samples.test[np.array(labels) == label]
        assert abs(side.sum() - len(side) / 5) < 1
        assert not side.all()


@given(st.lists(st.sampled_from("abcdefg"), min_size=2).filter(lambda g: len(set(g)) > 1))
def test_a_group_stays_on_one_side(groups):
    test = hold_out(pooled([0] * len(groups), groups), np.random.default_rng(0)).test
    assert 0 < test.sum() < len(test)
    assert not set(np.array(groups)[test]) & set(np.array(groups)[~test])


@given(st.integers(0, 99))
def test_dirichlet_deals_every_sample_once_and_skews_by_alpha(seed):
    def purity(alpha):
        sites = dirichlet_sites(pooled(np.arange(600) % 3), 20, alpha, np.random.default_rng(seed))
        assert sorted(int(i) for site in sites.values() for i in site.ids) == list(range(600))
        assert all(sites.values())
        return sum(max(map(site.labels.count, site.labels)) for site in sites.values()) / 600

    assert purity(0.1) > 0.7 > 0.45 > purity(1000)


def test_experiments_thin_training_samples_only(signals):
    settings = Settings(
        data=str(signals), classes_per_site=2, labels_per_class=4, missing_modalities=0.9
    )
    sites = [open_federation(settings).samples(f"s{index}") for index in range(4)]
    assert all((len(site.train_rows), len(site.test_rows)) == (8, 9) for site in sites)
    assert {len(site.columns) for site in sites} == {1}


@pytest.mark.parametrize("mode", ["L", "RGBA", "P", "I;16", "F", "CMYK", "exif"])
def test_every_kind_of_image_gives_the_same_pixels(tmp_path, mode):
    grey = Image.fromarray(np.array([[0, 51, 102], [153, 204, 255]], "u1"))
    path = tmp_path / "image.tiff"
    if mode == "exif":
        tags = Image.Exif()
        tags[0x0112] = 6
        grey.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "image.png", exif=tags)
    elif mode in ("I;16", "F"):
        Image.fromarray(np.asarray(grey).astype("u2" if mode == "I;16" else "f4") * 16).save(path)
    else:
        grey.convert(mode).save(path)
    assert np.array_equal(read_image(Media(path)), grey.convert("RGB"))


def test_litter_among_class_folders_changes_nothing(tmp_path):
    site = write_images(tmp_path) / "a"
    clean = content(read(site))
    for name in (".DS_Store", "red/Thumbs.db", "red/._0.png", "desktop.ini"):
        (site / name).write_bytes(b"litter")
    assert content(read(site)) == clean


def test_every_problem_with_images_is_found_at_once(tmp_path):
    site = write_images(tmp_path) / "a"
    Image.fromarray(np.eye(24, dtype="u1") * 255).save(site / "red" / "outline.png")
    Image.new("L", (24, 24)).save(site / "red" / "0_mask.png")
    (site / "red" / "broken.png").write_bytes(b"no image")
    Image.open(site / "red" / "1.png").save(site / "green" / "copy.bmp")
    report = "\n".join(faults(read(site)))
    for expected in (
        "outline.png: it looks like a seg",
        "0_mask.png: it looks",
        "broken.png: it cannot",
        "another label",
    ):
        assert expected in report
    assert "0_mask" not in "".join(faults(read(site, ignore="*_MASK*")))


def test_a_duplicate_may_not_cross_a_given_split_and_never_crosses_ours(tmp_path):
    copies = np.random.default_rng(0).normal(size=(15, 32, 3)).repeat(3, axis=0)
    same = {"acc": copies, "gyro": None, "label": np.array(["a"] * 45)}
    write_site(tmp_path / "given.npz", 0, split=np.array(["Test"] + ["train"] * 44), **same)
    assert "row 1: it is a duplicate of" in faults(read(tmp_path / "given.npz"))[0]
    write_site(tmp_path / "ours.npz", 0, **same)
    assert not faults(prepare(read(tmp_path / "ours.npz"), "ours", 0))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"label": np.array([{}] * 45)}, "cannot be read"),
        ({"acc": np.zeros((44, 8, 3))}, "'acc' has 44"),
        ({"acc": np.zeros((45, 2, 2, 2))}, "A modality is numbers"),
    ],
)
def test_a_malformed_npz_is_refused(tmp_path, arrays, message):
    write_site(tmp_path / "site.npz", 0, **arrays)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "site.npz")


def test_input_past_a_limit_is_refused(tmp_path, signals, monkeypatch):
    Image.new("1", (10_001, 10_000)).save(tmp_path / "huge.png")
    with pytest.raises(UserError, match="100,000,000 pixels"):
        read_image(Media(tmp_path / "huge.png"))
    assert "1001 classes" in faults(pooled(range(1001)))[0]
    monkeypatch.setattr(limits, "ARRAY_BYTES", 1000)
    with pytest.raises(UserError, match="limit"):
        read(signals / "s0.npz")
    monkeypatch.setattr(limits, "SITES", 3)
    with pytest.raises(UserError, match="4 sites; the limit is 3"):
        open_federation(Settings(data=str(signals)))
