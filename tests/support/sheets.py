"""Made-up exports, and what fedsift makes of them."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedsift.config.settings import Settings
from fedsift.data import checks
from fedsift.data.federation import forget, open_federation, reading_of
from fedsift.data.reading.sites import read_site


def save(path, table, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(table, str):
        path.write_text(table, encoding="utf-8")
    else:
        pd.DataFrame(table).to_csv(path, index=False, **options)
    return path


def ward(seed, n=60, **more):
    """Patients, of whom those with a high lactate are mostly septic."""
    rng, septic = np.random.default_rng(seed), np.arange(n) % 2
    columns = {
        "label": np.array(["stable", "septic"])[septic],
        "split": np.where(np.arange(n) < 0.7 * n, "train", "test"),
        "lactate": (3 + 1.5 * septic + rng.normal(0, 0.6, n)).round(2),
        "weight": rng.normal(75, 12, n).round(1),
    }
    return pd.DataFrame(columns | more)


def wards(**sites):
    """A folder with these tables as sites."""
    for name, table in sites.items():
        save(f"wards/{name}/samples.csv", table)
    return "wards"


def read(path, **settings):
    return read_site(Path(path), reading_of(Settings(**settings)))


def faults(samples):
    return [str(problem) for problem in checks.inspect(samples) if problem.fatal]


def review(data, **settings):
    """The problems and the doubts of a folder of sites, each as one text."""
    forget()
    problems = open_federation(Settings(data=str(data), **settings)).check()[1]
    doubts = [p for p in problems if p.doubt and not p.fatal]
    return "\n".join(str(p) for p in problems if p.fatal), "\n".join(map(str, doubts))
