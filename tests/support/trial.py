"""A made-up trial with three outcomes whose truth is known: a death, its time, and a stay."""

import numpy as np
import pandas as pd
from scipy.special import expit

import fedsift

INPUTS = ["age", "smoker", "stage", "pulse"]
TASKS = {
    "classification": {"label_column": "died", "ignore": "stay,days,event"},
    "regression": {"task": "regression", "label_column": "stay", "ignore": "died,days,event"},
    "survival": {
        "task": "survival",
        "label_column": "event",
        "duration_column": "days",
        "ignore": "died,stay",
    },
}


def score(table):
    stages = table.stage.map({"a": 0, "b": 0.5, "c": 1})
    return ((table.age - 60) / 15 + 0.6 * table.smoker + stages).to_numpy()


def hazard(table, level=0.0):
    return np.exp(score(table) + level) / 400


def site(seed, n=400, level=0.0):
    """Times are whole weeks, so that many are tied, and follow-up ends at 350 days."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.normal(60, 12, n).round(1),
            "smoker": rng.integers(0, 2, n),
            "stage": rng.choice(list("abc"), n, p=[0.45, 0.3, 0.25]),
            "pulse": rng.normal(75, 14, n).round(),
        }
    )
    time = rng.exponential(1 / hazard(table, level))
    seen_for = np.minimum(rng.exponential(600, n), 350)
    return table.assign(
        died=(rng.random(n) < expit(score(table) + level - 1.5)).astype(int),
        stay=(level + 2 * score(table) + rng.normal(0, 1, n)).round(2),
        days=7 * np.ceil(np.minimum(time, seen_for) / 7),
        event=(time <= seen_for).astype(int),
    )


def sites(count=3, n=400):
    return {f"s{index}": site(index, n, 0.4 * (index % 3 - 1)) for index in range(count)}


def split(tables):
    """With the last third of each marked as test."""
    return {
        name: table.assign(
            split=np.where(np.arange(len(table)) < len(table) * 2 / 3, "train", "test")
        )
        for name, table in tables.items()
    }


def pooled(tables):
    return pd.concat([table.assign(site=name) for name, table in tables.items()], ignore_index=True)


def study(tables, task, **settings):
    return fedsift.run(tables, **(TASKS[task] | settings))
