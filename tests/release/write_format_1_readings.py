"""Writes models of files that are now read in another way.

Run it as `write_format_1.py` is run.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import fedsift
from fedsift import files
from tests.release.write_format_1 import TEXT, run

SETTINGS = {"embedder": "tests.release.embedder:Colours", "window": 16, "rounds": 1, **TEXT}


def write_data(site, rng):
    def noisy(values):
        return (values + rng.normal(size=len(values))).round(2)

    def sheet(path, table):
        files.write(Path(path), pd.DataFrame(table).to_csv(index=False))

    label, rate = np.arange(160) // 80, {"a": 50, "b": 100}[site]
    clocks = {"time": np.arange(160) / rate, "epoch (ms)": 1.7e12 + 1000 * np.arange(160)}
    axes = {f"{axis}-axis (g)": noisy(label) for axis in "xy"}
    sheet(f"clocks/{site}/day.csv", {"label": label, **clocks, **axes})

    label = np.arange(20) % 2
    words = {"sex": rng.choice(["Male", "Female"], 20), "smoker": np.where(label, "yes", "no")}
    words["seen"] = [f"2020-01-{day + 1:02} in may" for day in range(20)]
    sheet(f"words/{site}/samples.csv", {"label": label, "age": noisy(label), "none": "NA", **words})

    rows = [{"label": row % 2, "trace": f"{row}.csv"} for row in range(10)]
    sheet(f"traces/{site}/samples.csv", rows)
    for row in range(10):
        sheet(
            f"traces/{site}/{row}.csv", {"t": np.arange(16) / 8, "v": noisy(np.full(16, row % 2))}
        )

    for shade, split in enumerate(("train", "val")):
        for number in range(5):
            folder = Path("folders", site, split, "scans")
            folder.mkdir(parents=True, exist_ok=True)
            pages = [rng.random((6, 6), "f4") ** (1 + shade) for _ in range(2)]
            pages[0][0, 0] = -20 if number == 0 else 0
            first, second = map(Image.fromarray, pages)
            first.save(folder / f"{number}.tif", save_all=True, append_images=[second])


def main(archive):
    rng, expected = np.random.default_rng(0), {}
    for site in "ab":
        write_data(site, rng)
    for data in ("clocks", "words", "traces", "folders"):
        run({"data": data, "out": f"scratch/{data}", **SETTINGS})
        shutil.copytree(f"scratch/{data}/sites/a/model", f"models/{data}")
        found = fedsift.load(f"models/{data}").predict(f"{data}/b")
        about = {"labels": found.labels, "probabilities": found.probabilities.tolist()}
        expected[data] = {"data": f"{data}/b", **about}
        shutil.rmtree(f"{data}/a")
    Path("readings.json").write_text(json.dumps(expected))
    shutil.rmtree("scratch")
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["FEDSIFT_CACHE"] = cache
        os.chdir(folder)
        main(target)
