"""Image folders and files as scanners and archives write them."""

from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from fedsift.config.settings import Settings
from fedsift.data.columns import Media
from fedsift.data.federation import open_federation
from fedsift.data.formats.images import read_image
from fedsift.errors import UserError
from tests.support.data import picture
from tests.support.runs import TINY, meddling, run
from tests.support.sheets import faults, read, save

RAMP = np.arange(256).reshape(16, 16)


def pictures(paths):
    rng = np.random.default_rng(0)
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(rng, 0, side=8).save(path, "png")


def sites(data="sites", **settings):
    federation = open_federation(Settings(data=data, **settings))
    return {name: federation.samples(name) for name in federation.names}


# ---- Folders ----


@pytest.mark.parametrize(
    ("layout", "splits", "test_folder"),
    [
        ("{split}/{label}", ["train", "val"], "val"),
        ("{split}/{label}", ["Training", "Validation", "Testing"], "Testing"),
        ("chest_xray/{split}/{label}", ["seg_train", "seg_test"], "seg_test"),
        ("{label}/{split}", ["train_set", "holdout"], "holdout"),
        ("{split}/{label}/images", ["TRAIN", "valid"], "valid"),
    ],
)
def test_split_folders_are_no_classes(layout, splits, test_folder):
    folders = [layout.format(split=s, label=label) for s in splits for label in ("clear", "tb")]
    pictures(f"sites/{site}/{folder}/{i}.png" for site in "ab" for folder in folders for i in "01")
    by_site = sites()
    assert list(by_site) == ["a", "b"] and by_site["a"].classes == ["clear", "tb"]
    assert by_site["a"].test.tolist() == [test_folder in name for name in by_site["a"].ids]
    assert [site.classes for site in sites("sites/a").values()] == [["clear", "tb"]]


@pytest.mark.parametrize("wrapper", ["Export 2024", "data/images", "PACS dump/jpg"])
def test_wrapper_folders_are_no_classes(wrapper):
    pictures(f"sites/{s}/{wrapper}/{c}/{i}.png" for s in "ab" for c in ("x", "y") for i in "01")
    assert [site.classes for site in sites().values()] == [["x", "y"]] * 2


@pytest.mark.parametrize("patient", ["Patient_{}", "{}3041", "case-{}-left"])
def test_a_patients_folder_stays_on_one_side(patient):
    folders = [f"{('mild', 'severe')[i % 2]}/{patient.format(i)}" for i in range(10)]
    pictures(f"sites/{s}/{folder}/{view}.png" for s in "ab" for folder in folders for view in "123")
    site = sites()["a"]
    tested, trained = ({site.groups[row] for row in r} for r in (site.test_rows, site.train_rows))
    assert site.classes == ["mild", "severe"] and (len(tested), len(trained)) == (2, 8)


def test_levels_that_could_be_either_are_refused_with_the_setting():
    pictures(f"site/{a}/{b}/{i}.png" for a in ("left", "right") for b in ("x", "y") for i in "01")
    with pytest.raises(UserError, match=r"folders=\*/label"):
        read("site")
    assert read("site", folders="*/label").classes == ["x", "y"]
    assert read("site", folders="label/group").groups[:3] == ["x", "x", "y"]


def test_a_listing_may_name_images_without_folder_or_suffix():
    pictures(f"site/part_{i % 2}/LES_{i:04}.JPG" for i in range(6))
    save("site/samples.csv", {"lesion": [f"les_{i:04}" for i in range(6)], "label": "nevus"})
    samples = read("site")
    assert {m: c.kind for m, c in samples.columns.items()} == {"lesion": "image"}
    assert samples.columns["lesion"].values[3].path.name == "LES_0003.JPG"
    pictures(["site/again/LES_0003.png"])
    assert "it may be again/LES_0003.png or part_1/LES_0003.JPG" in faults(read("site"))[0]


@pytest.mark.parametrize("cell", ["scans/{}/volume.nii.gz", r"D:\pacs\study{}\IM1", "far/{}.png"])
def test_cells_that_look_like_paths_never_become_text(cell):
    save("site/samples.csv", {"where": [*map(cell.format, range(8))], "label": "a"})
    with pytest.raises(UserError, match=r"ignore=where|no such file"):
        raise UserError(faults(read("site")))


# ---- Pixels ----


def shown(path, frame=""):
    return np.array(read_image(Media(Path(path), frame=frame)), int)


def dicom(path, pixels, colours="MONOCHROME2", syntax=None, **fields):
    data = pydicom.Dataset()
    data.SOPClassUID = uid.SecondaryCaptureImageStorage
    data.set_pixel_data(pixels, colours, 8 * pixels.itemsize)
    data.update(fields)
    if syntax:
        data.compress(syntax)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def lookup_table(first, entries):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first, 16])
    table.add_new("LUTData", "US", list(map(int, entries)))
    return [table]


CT = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": -872, "WindowWidth": 256}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.dcm", {}, RAMP),
        ("IM000001", {}, RAMP),
        ("1.2.840.113.7", {"colours": "MONOCHROME1"}, 255 - RAMP),
        ("a.DCM", CT, np.minimum(2 * RAMP, 255)),
        ("a.dcm", CT | {"colours": "MONOCHROME1"}, 255 - np.minimum(2 * RAMP, 255)),
        ("a.dcm", {"syntax": uid.RLELossless}, RAMP),
        ("a.dcm", {"VOILUTSequence": lookup_table(0, 257 * np.arange(256))}, RAMP),
        ("a.dcm", {"VOILUTSequence": lookup_table(9, [0, 65535])}, 255 * (RAMP > 9)),
        ("a.dcm", {"ModalityLUTSequence": lookup_table(0, np.arange(256)[::-1])}, 255 - RAMP),
        ("a.dcm", {"RescaleSlope": -1, "WindowCenter": -127, "WindowWidth": 256}, 255 - RAMP),
        ("a.dcm", {"PresentationLUTShape": "INVERSE"}, 255 - RAMP),
        ("a.dcm", {"PresentationLUTShape": "INVERSE", "colours": "MONOCHROME1"}, 255 - RAMP),
        ("a.dcm", dict.fromkeys([*CT, "NumberOfFrames", "PresentationLUTShape"]), RAMP),
    ],
)
def test_dicom_is_read_as_a_viewer_shows_it(name, options, expected):
    pixels = shown(dicom(name, RAMP.astype("u2"), **options))
    assert pixels[..., 0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k")),
        (uid.JPEGLosslessSV1, lambda a: imagecodecs.jpeg8_encode(a, lossless=True, predictor=1)),
        (uid.JPEGBaseline8Bit, lambda a: imagecodecs.jpeg8_encode(a, level=100)),
    ],
)
def test_compressed_dicom_is_read(syntax, encode):
    data = pydicom.dcmread(dicom("a.dcm", RAMP.astype("u1")))
    data.file_meta.TransferSyntaxUID = syntax
    data.PixelData = pydicom.encaps.encapsulate([encode(RAMP.astype("u1"))])
    data.save_as("a.dcm")
    assert shown("a.dcm")[..., 0] == pytest.approx(RAMP, abs=2)


def test_a_range_of_padding_is_black_and_does_not_darken_the_rest():
    data = pydicom.dcmread(dicom("a.dcm", np.r_[RAMP, 4000 + RAMP].astype("u2")))
    data.add_new("PixelPaddingValue", "US", 4255)
    data.add_new("PixelPaddingRangeLimit", "US", 4000)
    data.save_as("a.dcm")
    assert shown("a.dcm")[..., 0].tolist() == np.r_[RAMP, 0 * RAMP].tolist()


def test_float_dicom_is_read():
    data = pydicom.dcmread(dicom("a.dcm", RAMP.astype("u2")))
    del data.PixelData, data.BitsStored, data.HighBit, data.PixelRepresentation
    data.BitsAllocated, data.FloatPixelData = 32, (RAMP / 512).astype("<f4").tobytes()
    data.save_as("a.dcm")
    assert shown("a.dcm")[..., 0].tolist() == RAMP.tolist()


@pytest.mark.parametrize("patient", ["ANONYMOUS", "", "0000", "the same for all"])
def test_of_anonymised_dicom_the_study_is_the_group(patient):
    for study, cut in np.ndindex(4, 2):
        fields = {"PatientID": patient, "StudyInstanceUID": f"1.2.{study}"}
        dicom(f"site/{'xy'[study % 2]}/{study}{cut}.dcm", (RAMP + cut).astype("u2"), **fields)
    groups = read("site").groups
    assert len(set(groups)) == 4 and groups[::2] == groups[1::2]


def test_colour_dicom_keeps_its_colours():
    rgb = np.dstack([RAMP, 255 - RAMP, RAMP // 2]).astype("u1")
    ybr = np.array(Image.fromarray(rgb).convert("YCbCr"))
    assert shown(dicom("a.dcm", rgb, "RGB")).tolist() == rgb.tolist()
    assert shown(dicom("b.dcm", ybr, "YBR_FULL")) == pytest.approx(rgb, abs=3)


def test_a_dicom_patient_is_a_group_and_no_header_field_leaves():
    rng, secrets = np.random.default_rng(0), ["Vasquez", "H7731", "19470203", "Mercy"]
    for site, patient, view in np.ndindex(2, 10, 2):
        fields = {"PatientName": "Vasquez^Ada", "PatientID": f"H7731{patient}"}
        fields |= {"PatientBirthDate": "19470203", "InstitutionName": "Mercy"}
        path = f"sites/s{site}/{'xy'[patient % 2]}/IM{patient}{view}"
        dicom(path, rng.integers(0, 999, (16, 16), "u2"), **fields)
    site, sent = sites()["s0"], []
    assert len(set(site.groups)) == 10 and len({site.groups[row] for row in site.test_rows}) == 2
    keep = meddling(lambda _, answer: sent.append(answer()) or sent[-1])
    out = run("sites", embedder=TINY, grid=keep, rounds=1).out
    everything = b"".join([*sent, *(p.read_bytes() for p in out.rglob("*") if p.is_file())])
    assert sent and not any(text.encode() in everything for text in [*secrets, *site.groups])


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.dcm"])
def test_several_frames_are_refused_until_one_is_chosen(name):
    frames = np.array([np.roll(RAMP, shift, 0) for shift in range(3)], "u1")
    first, *rest = map(Image.fromarray, frames)
    if name == "a.dcm":
        dicom(name, frames)
    else:
        first.save(name, save_all=True, append_images=rest)
    with pytest.raises(UserError, match=r"3 frames or pages\. Set frames="):
        shown(name)
    assert shown(name, "middle")[..., 0].tolist() == frames[1].tolist()
    assert shown(name, "first")[..., 0].tolist() == frames[0].tolist()


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
def test_sixteen_bit_colour_keeps_its_depth(encode):
    rgb = np.dstack([RAMP, 255 - RAMP, RAMP // 2])
    Path("a.png").write_bytes(encode((4 * rgb).astype("u2")))  # a 10-bit camera
    assert shown("a.png").tolist() == rgb.tolist()


@pytest.mark.parametrize("code", [-9999, -3.4e38, np.nan, np.inf, 1e9])
def test_one_no_data_pixel_does_not_flatten_a_float_image(code):
    values = 20 + RAMP.astype("f4") / 100
    values[5, 5] = code
    Image.fromarray(values).save("a.tif")
    assert np.sum(shown("a.tif")[..., 0] != RAMP) == 1


def test_a_sheet_beside_images_is_doubted_until_its_label_is_named():
    pictures(f"site/part_{i % 2}/IMG_{i}.png" for i in range(6))
    save("site/metadata.csv", {"image_id": [f"IMG_{i}" for i in range(6)], "dx": [*"aaabbb"]})
    assert [p.doubt for p in read("site").problems if "label-column" in p.cause] == [True]
    assert sites("site", label_column="dx")["site"].classes == ["a", "b"]


def test_under_epsilon_one_test_image_does_not_decide_on_the_validation_images():
    pictures(f"a/{side}/{label}/0.png" for side in ("train", "val", "test") for label in "xy")
    for epsilon, tested in (("none", 2), (1, 4)):
        assert (
            len(open_federation(Settings(data="a", epsilon=epsilon)).samples("a").test_rows)
            == tested
        )
