"""python -m benchmarks.outcomes DATA

Regression and survival, beside training alone and a usual tool on the pooled rows.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.tasks import print_table, run
from fedsift.common.words import percent
from fedsift.config.settings import Config, Settings
from fedsift.data.federation import open_federation, reading_of
from fedsift.data.samples import Samples
from fedsift.models.alone_outcomes import AloneOutcome
from fedsift.report.figures import main_of, named_cell, value_of
from fedsift.schema import agreement
from fedsift.scores.measures import OfNumber, OfSurvival

TASKS: dict[str, Config] = {
    "exam": {"task": "regression", "site-column": "school", "label-column": "normexam"},
    "beijing": {
        "task": "regression",
        "site-column": "station",
        "label-column": "pm25",
        "ignore": "level",
    },
    "tcga": {
        "task": "survival",
        "site-column": "region",
        "label-column": "died",
        "duration-column": "days",
    },
}


def pooled(settings: Settings) -> float:
    """The score of the learner behind `alone`, on all training rows. It is told no site."""
    sites = open_federation(settings).check()[0]
    shape = agreement.united([site.shapes() for site in sites.values()])["table"]
    sites = {
        name: replace(site, columns={"table": site.columns["table"].aligned(shape)})
        for name, site in sites.items()
    }
    everyone = Samples.joined("", sites)
    model = AloneOutcome(everyone.take(everyone.train_rows), reading_of(settings))
    measures = OfNumber() if settings.task == "regression" else OfSurvival()
    sums = np.zeros(3)
    for site in sites.values():
        if len(site.test_rows):
            test = site.take(site.test_rows)
            sums += measures.main_ratio(test.truth, model.outputs(test)).sums(test.units)
    return float(sums[0] / sums[1]) ** (0.5 if settings.task == "regression" else 1)


def rows(data: Path) -> Iterator[list[object]]:
    for name, task in TASKS.items():
        config = task | {"data": str(data / name / f"{name}.csv")}
        summary = run(name, config)[0]
        measures = summary["measures"]
        main = main_of(measures)
        yield [
            f"{name}, {main}",
            value_of(measures["alone"]),
            value_of({"value": pooled(Settings.of(config)), "high": None}),
            named_cell(measures, main),
            value_of(summary["elsewhere"][main]),
            percent(summary.get("coverage")),
        ]


if __name__ == "__main__":
    header = ["task", "alone", "pooled", "`sift`", "each site left out", "within the 90 % interval"]
    print_table(header, rows(Path(sys.argv[1])))
