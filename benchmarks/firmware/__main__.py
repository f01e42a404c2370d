"""OMP_NUM_THREADS=1 python -m benchmarks.firmware DATA agreement|board

`board` needs emlearn, and Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fedsift
from benchmarks.firmware import forest
from benchmarks.firmware.running import on_board, on_host
from benchmarks.models import arrays, trained
from benchmarks.tasks import print_table
from fedsift.common import files
from fedsift.common.records import Array
from fedsift.common.words import size
from fedsift.data.samples import Samples
from fedsift.export import export
from fedsift.storage.models import open_model

Rows = Iterator[list[object]]
SITES = 4
"""The first so many sites' models are exported."""


def _model_folder(out: Path, site: str) -> Path:
    return out / "sites" / files.folder_name(site) / "model"


def _inputs(folder: Path, parts: list[Samples]) -> list[Array]:
    model = open_model(folder)
    given = [arrays(part, model) for part in parts]
    return [np.concatenate([part[name] for part in given]) for name in model.modalities]


def _classes(folder: Path, parts: list[Samples]) -> Array:
    classes = open_model(folder).classes
    return np.concatenate([part.targets(classes) for part in parts]).argmax(axis=1)


def agreement(data: Path, scratch: Path) -> Rows:
    for task in ("har", "myo", "cwru", "heart", "demo"):
        out, sites = trained(task, "sift", data)
        tests = {name: site.take(site.test_rows) for name, site in sites.items()}
        same: dict[str, list[bool]] = {"own": [], "others": [], "flag": []}
        for name in [*sites][:SITES]:
            folder = _model_folder(out, name)
            model, needs = fedsift.load(folder), export(folder, scratch / "model.c")[1]
            others = [test for other, test in tests.items() if other != name]
            for whose, parts in (("own", [sites[name]]), ("others", others)):
                inputs = _inputs(folder, parts)
                inputs = [values[:: len(values) // 500 + 1] for values in inputs]
                whole = model.predict(dict(zip(model.modalities, inputs, strict=True)))
                answers, flags = on_host(scratch / "model.c", inputs, len(model.classes))
                same[whose] += (answers.argmax(1) == whole.probabilities.argmax(1)).tolist()
                same["flag"] += (flags == whole.unfamiliar).tolist()
        words = needs.split()
        shares = (f"{100 * np.mean(hits):.1f}" for hits in same.values())
        yield [task, " ".join(words[3:5]), " ".join(words[8:10]), *shares]


def board(data: Path, scratch: Path) -> Rows:
    """Accuracy is over every site's own model. The rest is of the first site's."""
    out, sites = trained("har", "sift", data)
    source, first = scratch / "model.c", _model_folder(out, next(iter(sites)))
    tests = {name: site.take(site.test_rows) for name, site in sites.items()}
    shown = [values[::4] for values in _inputs(first, [next(iter(tests.values()))])]

    def row(title: str, hits: list[bool], *options: str) -> list[object]:
        result = on_board(source, shown, *options)
        instructions = f"{result.instructions / 1e6:.2f}"
        return [
            title,
            f"{100 * np.mean(hits):.1f}",
            size(result.flash),
            size(result.ram),
            instructions,
        ]

    for flash in (None, 64_000, 40_000):
        hits: list[bool] = []
        for name in reversed(sites):
            folder = _model_folder(out, name)
            export(folder, source, flash)
            answers, _ = on_host(source, _inputs(folder, [tests[name]]), len(sites[name].classes))
            hits += (answers.argmax(axis=1) == _classes(folder, [tests[name]])).tolist()
        on_this_machine = on_host(source, shown, answers.shape[1])[0].argmax(axis=1)
        assert (on_board(source, shown).classes == on_this_machine).all()
        yield row(f"fedsift, `--size {flash // 1000}kB`" if flash else "fedsift", hits)

    training = {name: site.take(site.train_rows) for name, site in sites.items()}
    cohorts = {"alone": [[name] for name in reversed(sites)], "pooled": [[*sites]]}
    for title, groups in cohorts.items():
        hits = []
        for names in groups:
            seen, unseen = ([parts[name] for name in names] for parts in (training, tests))
            trees = forest.fitted(_inputs(first, seen), _classes(first, seen))
            answers = trees.predict(forest.features(_inputs(first, unseen)))
            hits += (answers == _classes(first, unseen)).tolist()
        yield row(f"emlearn's forest, {title}", hits, *forest.write(trees, source))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        places = Path(sys.argv[1]), Path(temporary)
        if sys.argv[2] == "agreement":
            header = [
                "task",
                "flash",
                "RAM",
                "same class, at the site",
                "at other sites",
                "same flag",
            ]
            print_table(header, agreement(*places))
        else:
            print_table(["", "accuracy", "flash", "RAM", "million instructions"], board(*places))
