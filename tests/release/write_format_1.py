"""Writes what a release stores, from made-up data: python write_format_1.py ARCHIVE.zip

Run it with the released commit on PYTHONPATH, and this folder copied into its tests. Every path in
the archive is relative, and no private key is in it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from fedsift.embedded import EmbeddedGrid, run_embedded, simulated_nodes

import fedsift
from fedsift import files
from fedsift.data.federation import forget

CLASSES = np.array(["rest", "run", "walk"])
TEXT = {"text-embedder": "tests.release.embedder:Letters", "precision": "float32"}
MODELS = {
    "weighted": ("signals", {}),
    "linear": ("signals", {"strategy": "fedavg"}),
    "forest": ("signals", {"strategy": "mfedmc", "encoder": "head"}),
    "sum": ("signals", {"strategy": "fedavg", "encoder": "head", "fusion": "sum"}),
    "joint": ("listing", {"strategy": "mmfed", **TEXT}),
    "table-and-text": ("listing", TEXT),
    "several-labels": ("several", {}),
}
HALF_FINISHED = {
    "sift": ("signals", {}),
    "sift-on-a-table": ("listing", TEXT),
    "cfl": ("signals", {"strategy": "cfl", "encoder": "head", "codec": "int8"}),
    "mfedmc": ("signals", {"strategy": "mfedmc", "encoder": "head"}),
    "harmony": ("listing", {"strategy": "harmony", **TEXT}),
}


def write_data():
    rng = np.random.default_rng(0)
    labels = np.arange(27) % 3
    split = np.where(np.arange(27) < 18, "train", "test")
    for folder in ("signals", "several"):
        Path(folder).mkdir()
    for site in "abc":
        level = np.cos(2 * labels[:, None, None] + np.arange(2))
        acc, gyro = ((level + n * rng.normal(size=(27, 16, 2))).astype("f2") for n in (1, 2))
        np.savez(f"signals/{site}.npz", acc=acc, gyro=gyro, label=CLASSES[labels], split=split)
        targets = rng.random((27, 3)) < 0.4
        table = (2 * targets + rng.normal(size=(27, 3))).astype("f2")
        np.savez(f"several/{site}.npz", lab=table, label=targets, split=split)
        rows = ["label,split,age,pulse,note"]
        for row, label in enumerate(labels):
            words = rng.choice([*CLASSES, CLASSES[label], CLASSES[label], "today"], 5)
            pulse = "" if row % 7 == 3 else f"{70 + 15 * label + rng.normal(0, 9):.1f}"
            cells = [CLASSES[label], split[row], str(rng.integers(20, 80)), pulse, " ".join(words)]
            rows.append(",".join(cells))
        files.write(Path("listing", site, "samples.csv"), "\n".join(rows) + "\n")


def run(config, grid=EmbeddedGrid):
    forget()
    run_embedded(config, grid(simulated_nodes(config, "client_app:app")), "server_app:app")


class Interrupted(EmbeddedGrid):
    """Stops in round 3, after the sites have answered, so their stores are a step ahead."""

    def pull_messages(self, message_ids):
        replies = super().pull_messages(message_ids)
        history = Path(self.out, "history.jsonl")
        if history.exists() and history.read_text().count("\n") == 3:
            raise KeyboardInterrupt
        return replies


def command(*arguments):
    subprocess.run([sys.executable, "-m", "fedsift", *arguments], check=True)


def main(archive):
    write_data()
    expected = {"models": {}, "runs": {}}
    for name, (data, settings) in MODELS.items():
        run({"data": data, "out": f"scratch/{name}", "rounds": 3, **settings})
        shutil.copytree(f"scratch/{name}/sites/a/model", f"models/{name}")
        sample = str(sorted(Path(data).iterdir())[1])
        found = fedsift.load(f"models/{name}").predict(sample)
        about = {"labels": found.labels, "probabilities": found.probabilities.tolist()}
        expected["models"][name] = {"data": sample, **about}
    for name, (data, settings) in HALF_FINISHED.items():
        config = {"data": data, "out": f"runs/{name}", "rounds": 4, **settings}
        Interrupted.out = config["out"]
        with suppress(KeyboardInterrupt):
            run(config, Interrupted)
        run(config | {"out": f"scratch/whole-{name}"})
        summary = json.loads(Path(f"scratch/whole-{name}/summary.json").read_text())
        expected["runs"][name] = {"config": config, "summary": summary}
    Path("expected.json").write_text(json.dumps(expected))

    command("compare", "--data=several", "--strategy=sift", "--seeds=1", "--rounds=1", "--out=both")
    command("init", "study", "--data", "signals", "--set", "rounds=2")
    project = Path("study/pyproject.toml")
    text = project.read_text().replace(f"{Path.cwd()}/study/", "")
    project.write_text(text.replace(str(Path.cwd()), ".."))
    for example in Path(fedsift.__file__).parents[1].glob("docs/examples/*.py"):
        shutil.copy(example, "study")
    command("provision", "keys", "--host", "localhost", "--site", "a", "--site", "b")
    for unwanted in [*Path("keys").rglob("*.key"), *Path().rglob("report.html")]:
        unwanted.unlink()
    shutil.rmtree("scratch")
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        os.environ["FEDSIFT_CACHE"] = cache
        os.chdir(folder)
        main(target)
