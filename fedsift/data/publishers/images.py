"""BUSI, LungHist700, Imagenette and DFC23."""

import json
import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsift.data.formats.images import read_pixels
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.folders import read_class_folders
from fedsift.data.samples import Column, Media, Samples
from fedsift.errors import UserError
from fedsift.values import Reading


def busi(root: Path, reading: Reading) -> Samples:
    """Without the masks, and with one image from each set of near-duplicates.

    A set whose members disagree on the label is left out whole.
    """
    from scipy.sparse.csgraph import connected_components

    scans = read_class_folders(root, reading.but(ignore=["*_mask*"], folders="label"))
    thumbnails = [read_pixels(scan, 32).mean(axis=2) for scan in scans.columns["image"].values]
    alike = np.corrcoef(np.reshape(thumbnails, (len(scans), -1))) > 0.95
    sets = defaultdict(list)
    for row, number in enumerate(connected_components(alike)[1]):
        sets[number].append(row)
    kept = sorted(rows[0] for rows in sets.values() if len({scans.labels[r] for r in rows}) == 1)
    return scans.take(kept).noting(
        f"BUSI has {len(scans)} images; their masks and {len(scans) - len(kept)} near-duplicates"
        " are left out."
    )


def lunghist700(root: Path, reading: Reading) -> Samples:
    """The three superclasses, grouped by patient."""
    slides = read_class_folders(root / "images", reading.but(ignore=[], folders="label"))
    sheet = Sheet(root / "data.csv", reading.but(ignore=[]))
    cells = {name: sheet.words(name).tolist() for name in sheet.names}
    keys = zip(
        *(cells[c] for c in ("superclass", "subclass", "resolution", "image_id")), strict=True
    )
    patients = dict(
        zip(("_".join(filter(None, k)) for k in keys), cells["patient_id"], strict=True)
    )
    stems = [Path(name).stem for name in slides.ids]
    if unknown := [stem for stem in stems if stem not in patients]:
        raise UserError(f"{root / 'data.csv'} has no row for {unknown[0]}. Download it again.")
    return replace(
        slides,
        labels=[(stem.split("_")[0],) for stem in stems],
        groups=[patients[stem] for stem in stems],
    )


def imagenette(root: Path, reading: Reading) -> Samples:
    """`train` and `val` pooled. Each site holds out its own test samples."""
    return read_class_folders(root, reading.but(ignore=["*.csv"], folders="*/label"))


def dfc23(root: Path, reading: Reading) -> dict[str, Samples]:
    """A sample per roof, cropped from both images. Tiles are named SATELLITE_CITY_LAT_LON."""
    coco = json.loads((root / "roof_fine_train.json").read_text(encoding="utf-8"))
    tiles = {image["id"]: Path(image["file_name"]).name for image in coco["images"]}
    classes = {category["id"]: category["name"] for category in coco["categories"]}
    folder = root / "train" if (root / "train").is_dir() else root
    cities = defaultdict(list)
    for roof in coco["annotations"]:
        left, top, width, height = roof["bbox"]
        box = (
            int(left),
            int(top),
            math.ceil(left + max(width, 1)),
            math.ceil(top + max(height, 1)),
        )
        tile = tiles[roof["image_id"]]
        city = re.sub(r"([_\-.]+\d+)*$", "", Path(tile).stem)
        city = city if reading.legacy else city.partition("_")[2] or city
        cities[city].append((f"{tile}#{roof['id']}", classes[roof["category_id"]], tile, box))
    return {
        city: Samples(
            source=str(folder),
            ids=[name for name, *_ in roofs],
            labels=[(label,) for _, label, *_ in roofs],
            groups=[tile for *_, tile, _ in roofs],
            columns={
                name: Column.of_items(
                    "image",
                    [
                        Media(folder / name / tile, box, legacy=reading.legacy)
                        for *_, tile, box in roofs
                    ],
                )
                for name in ("rgb", "sar")
            },
        )
        for city, roofs in cities.items()
    }
