"""The readers, on small made-up files in each publisher's layout."""

import json

import h5py
import numpy as np
import pytest
import soundfile
from PIL import Image

from fedsift.config.settings import Settings
from fedsift.data.federation import open_federation
from fedsift.data.formats.images import read_image
from tests.support.data import picture


@pytest.fixture
def root(tmp_path):
    return tmp_path / "download" / "unpacked"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def with_folder(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def sites_in(root, **settings):
    sites, problems = open_federation(Settings(data=str(root.parent), **settings)).check()
    assert not [problem for problem in problems if problem.fatal]
    return sites


def shapes(site):
    return {name: (c.shape().length, len(c.channels)) for name, c in site.columns.items()}


def test_busi_leaves_out_masks_and_near_duplicates(root, rng):
    for label in ("benign", "malignant"):
        for number in range(1, 6):
            picture(rng, 0).save(with_folder(root / label / f"{label} ({number}).png"))
            for suffix in ("_mask", "_mask_1"):
                Image.new("1", (24, 24)).save(root / label / f"{label} ({number}){suffix}.png")
    Image.open(root / "benign/benign (1).png").point(lambda v: v + 3).save(
        root / "benign/benign (2).png"
    )
    Image.open(root / "benign/benign (3).png").save(root / "malignant/malignant (1).png")
    kept = sorted(name for site in sites_in(root, sites=2).values() for name in site.ids)
    assert [name.split("/")[1][:-4] for name in kept] == [
        *(f"benign ({n})" for n in (1, 4, 5)),
        *(f"malignant ({n})" for n in (2, 3, 4, 5)),
    ]


def test_lunghist_has_three_classes_and_keeps_patients_together(root, rng):
    rows = ["superclass,subclass,resolution,image_id,patient_id"]
    for patient, (kind, grade) in enumerate(
        [("aca", "bd"), ("aca", "md"), ("nor", ""), ("scc", "pd")]
    ):
        name = f"{kind}_{grade}".rstrip("_")
        for number in (1, 2):
            picture(rng, 0).save(with_folder(root / "images" / name / f"{name}_20x_{number}.jpg"))
            rows.append(f"{kind},{grade},20x,{number},{patient}")
    (root / "data.csv").write_text("\n".join(rows))
    sites = sites_in(root, sites=2).values()
    assert {label for site in sites for label in site.classes} == {"aca", "nor", "scc"}
    assert sum(len(set(site.groups)) for site in sites) == 4


def test_imagenette_pools_both_parts(root, rng):
    for part in ("train", "val"):
        for label in ("n01440764", "n02102040"):
            picture(rng, 1).convert("L").save(with_folder(root / part / label / "1.JPEG"), "JPEG")
    (site,) = sites_in(root, sites=1).values()
    assert (len(site), site.classes) == (4, ["n01440764", "n02102040"])


def test_dfc23_crops_a_roof_from_both_images(root, rng):
    tiles = ["GF2_Berlin_52.5_13.3.tif", "SV_New_York_40.7_-74.0.tif", "SV_Berlin_52.6_13.3.tif"]
    for tile in tiles:
        picture(rng, 0, 64).save(with_folder(root / "train/rgb" / tile))
        Image.fromarray(rng.random((64, 64), "f4")).save(with_folder(root / "train/sar" / tile))
    roofs = [{"id": i, "image_id": i, "category_id": 1, "bbox": [i, 2.5, 10, 20]} for i in range(3)]
    images = [{"id": index, "file_name": tile} for index, tile in enumerate(tiles)]
    coco = {"images": images, "annotations": roofs, "categories": [{"id": 1, "name": "flat"}]}
    (root / "roof_fine_train.json").write_text(json.dumps(coco))
    sites = sites_in(root)
    assert {name: len(site) for name, site in sites.items()} == {"Berlin": 2, "New_York": 1}
    assert read_image(sites["Berlin"].columns["sar"].values[0]).size == (10, 21)


def test_uci_har_drops_the_window_that_overlaps_the_test_part(root, rng):
    with_folder(root / "activity_labels.txt").write_text("1 WALKING\n2 SITTING\n")
    for subject, part in enumerate(("train", "test"), 1):
        np.savetxt(with_folder(root / part / f"y_{part}.txt"), [1] * 10 + [2] * 10, "%d")
        np.savetxt(root / part / f"subject_{part}.txt", [subject] * 20, "%d")
        for signal in ("total_acc", "body_gyro"):
            for axis in "xyz":
                file = root / part / "Inertial Signals" / f"{signal}_{axis}_{part}.txt"
                np.savetxt(with_folder(file), rng.normal(size=(20, 128)))
    site = sites_in(root)["subject-02"]
    assert shapes(site) == {"acc": (128, 3), "gyro": (128, 3)}
    assert [site.ids[row] for row in site.test_rows] == ["8", "9", "18", "19"]
    assert not {"7", "10", "17"} & set(site.ids)


def test_dsa_has_a_modality_per_body_unit(root, rng):
    for name in ("a01/p1/s01", "a02/p1/s01", "a01/p2/s01"):
        np.savetxt(
            with_folder(root / f"{name}.txt"),
            np.arange(45) + rng.random((125, 45)) / 2,
            delimiter=",",
        )
    site = sites_in(root)["p1"]
    assert site.classes == ["a01", "a02"]
    assert [int(site.columns[m].values[0][0, 0]) for m in ("torso", "right_arm", "left_leg")] == [
        0,
        9,
        36,
    ]


def test_ptb_xl_has_several_labels_and_two_sets_of_leads(root):
    with_folder(root / "scp_statements.csv").write_text(",diagnostic_class\nIMI,MI\nLVH,HYP\nSR,\n")
    rows = ["ecg_id,patient_id,site,scp_codes,filename_lr"]
    for number, codes in enumerate([{"IMI": 100.0, "LVH": 0.0, "SR": 0.0}, {"SR": 0.0}]):
        rows.append(f'{number},{number}.0,2.0,"{codes}",records100/{number}_lr')
        with_folder(root / f"records100/{number}_lr.hea").write_text(
            f"{number}_lr 12 100 50\n" + f"{number}_lr.dat 16 1000.0(0)/mV\n" * 12
        )
        np.tile(np.arange(12, dtype="<i2") * 500 + number, 50).tofile(
            root / f"records100/{number}_lr.dat"
        )
    (root / "ptbxl_database.csv").write_text("\n".join(rows))
    site = sites_in(root)["site-2"]
    assert site.labels == [("HYP", "MI"), ()]
    assert site.columns["chest"].values[0][0].tolist() == [3, 3.5, 4, 4.5, 5, 5.5]


@pytest.mark.parametrize("nested", [False, True])
def test_meld_has_a_site_per_frequent_speaker(root, nested):
    for part, count in (("train", 100), ("dev", 1), ("test", 2)):
        rows = [f"None {part} {i},Ross,joy,{i},0" for i in range(count)] + [
            f"Hi {part},Waiter,fear,999,1"
        ]
        header = "Utterance,Speaker,Emotion,Dialogue_ID,Utterance_ID"
        with_folder(root / (part * nested) / f"{part}_sent_emo.csv").write_text(
            "\n".join([header, *rows])
        )
    soundfile.write(
        with_folder(root / ("train" * nested) / "train_splits/dia0_utt0.wav"), np.zeros(800), 8000
    )
    sites = sites_in(root)
    assert {n: (len(s.train_rows), len(s.test_rows)) for n, s in sites.items()} == {
        "Ross": (101, 2),
        "others": (2, 1),
    }
    assert sites["Ross"].columns["audio"].present.sum() == 1


def test_actionsense_keeps_good_activities_at_ten_hertz(root, rng):
    events = [
        ("Peel", "Start", "", 0),
        ("Peel", "Stop", "Good", 25),
        ("Stack", "Start", "", 30),
        ("Stack", "Stop", "Bad", 55),
    ]
    streams = {"myo-left/emg": (160, 8), "xsens-joints/rotation_xzy_deg": (60, 28, 3)}
    for subject, extra in (("S00", {"tactile-glove-left/tactile_data": (6, 4, 4)}), ("S06", {})):
        with h5py.File(
            with_folder(root / f"2022_streamLog_actionNet-wearables_{subject}.hdf5"), "w"
        ) as file:
            file["experiment-activities/activities/data"] = np.array(
                [[*e[:3], ""] for e in events], "S"
            )
            file["experiment-activities/activities/time_s"] = [[1.0 * e[3]] for e in events]
            for name, (rate, *shape) in (streams | extra).items():
                file[f"{name}/data"] = rng.normal(size=(60 * rate, *shape))
                file[f"{name}/time_s"] = np.arange(60 * rate)[:, None] / rate
    with h5py.File(root / "2021_streamLog_actionNet-wearables_S00.hdf5", "w") as file:
        file["experiment-calibration/body/data"] = [0]
    sites = sites_in(root)
    assert sites["S00"].labels == [("Peel",)] * 2
    assert shapes(sites["S06"]) == {"body": (100, 66), "emg_left": (100, 8)}
    assert shapes(sites["S00"])["tactile_left"] == (100, 16)
