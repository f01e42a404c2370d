"""BUSI, LungHist700, Imagenette and DFC23."""

import json
import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsift.data.columns import Column, Media
from fedsift.data.formats.images import read_pixels
from fedsift.data.formats.sheet import Sheet
from fedsift.data.numbering import rows_by
from fedsift.data.reading.sites import read_site
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.values import Reading


def busi(root: Path, reading: Reading) -> Samples:
    """Read BUSI without its masks, and with one image from each set of near-duplicates.

    A set whose members disagree on the label is left out whole.
    """
    from scipy.sparse.csgraph import connected_components

    scans = _class_folders(root, reading.but(ignore=["*_mask*"], folders="label"))
    thumbnails = [read_pixels(scan, 32).mean(axis=2) for scan in scans.columns["image"].values]
    alike = np.corrcoef(np.reshape(thumbnails, (len(scans), -1))) > 0.95
    duplicates = rows_by(connected_components(alike)[1])
    kept = sorted(rows[0] for rows in duplicates if len({scans.labels[row] for row in rows}) == 1)
    return scans.take(kept).noting(
        f"BUSI has {len(scans)} images; their masks and {len(scans) - len(kept)} near-duplicates"
        " are left out."
    )


def lunghist700(root: Path, reading: Reading) -> Samples:
    """Read LungHist700, with its three superclasses as labels and its patients as groups."""
    slides = _class_folders(root / "images", reading.but(ignore=[], folders="label"))
    sheet = Sheet(root / "data.csv", reading.but(ignore=[]))
    cells = {name: sheet.words(name).tolist() for name in sheet.names}
    name_parts = [cells[name] for name in ("superclass", "subclass", "resolution", "image_id")]
    listed = ["_".join(filter(None, parts)) for parts in zip(*name_parts, strict=True)]
    patients = dict(zip(listed, cells["patient_id"], strict=True))
    stems = [Path(name).stem for name in slides.ids]
    if unknown := [stem for stem in stems if stem not in patients]:
        raise UserError(f"{root / 'data.csv'} has no row for {unknown[0]}. Download it again.")
    return replace(
        slides,
        labels=[(stem.split("_")[0],) for stem in stems],
        groups=[patients[stem] for stem in stems],
    )


def imagenette(root: Path, reading: Reading) -> Samples:
    """Read Imagenette with `train` and `val` pooled. Each site holds out its own test samples."""
    return _class_folders(root, reading.but(ignore=["*.csv"], folders="*/label"))


class _Roof(NamedTuple):
    id: str
    label: str
    tile: str
    box: tuple[int, int, int, int]


def dfc23(root: Path, reading: Reading) -> dict[str, Samples]:
    """Read DFC23: a site per city, and a sample per roof, cropped from both images of its tile."""
    coco = json.loads((root / "roof_fine_train.json").read_text(encoding="utf-8"))
    tiles = {image["id"]: Path(image["file_name"]).name for image in coco["images"]}
    classes = {category["id"]: category["name"] for category in coco["categories"]}
    folder = root / "train" if (root / "train").is_dir() else root
    cities = defaultdict(list)
    for annotation in coco["annotations"]:
        left, top, width, height = annotation["bbox"]
        right = math.ceil(left + max(width, 1))
        bottom = math.ceil(top + max(height, 1))
        tile = tiles[annotation["image_id"]]
        label = classes[annotation["category_id"]]
        roof = _Roof(
            f"{tile}#{annotation['id']}", label, tile, (int(left), int(top), right, bottom)
        )
        cities[_city(tile)].append(roof)

    def crops(modality: str, roofs: list[_Roof]) -> Column:
        images = folder / modality
        items = [Media(images / roof.tile, roof.box, stretch=reading.stretch) for roof in roofs]
        return Column.of_items("image", items)

    return {
        city: Samples(
            source=str(folder),
            ids=[roof.id for roof in roofs],
            labels=[(roof.label,) for roof in roofs],
            groups=[roof.tile for roof in roofs],
            columns={"rgb": crops("rgb", roofs), "sar": crops("sar", roofs)},
        )
        for city, roofs in cities.items()
    }


def _city(tile: str) -> str:
    """The city of a tile named SATELLITE_CITY_LAT_LON."""
    place = re.sub(r"([_\-.]+\d+)*$", "", Path(tile).stem)
    return place.partition("_")[2] or place


def _class_folders(root: Path, reading: Reading) -> Samples:
    """A publisher's names are known to hold no patient, whatever they look like."""
    return read_site(root, reading.but(file_names="*"))
