"""Made-up patients whose true risk is known."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit


def patients(seed, n=900):
    """Risk rises with age, at both ends of the pulse, in ward c, and where `crp` was not taken."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.normal(60, 12, n).round(1),
            "pulse": rng.normal(75, 14, n).round(),
            "crp": np.where(rng.random(n) < 0.2, np.nan, rng.normal(20, 5, n).round(1)),
            "smoker": rng.integers(0, 2, n),
            "ward": rng.choice(list("abc"), n),
        }
    )
    table["label"] = (rng.random(n) < risk(table)).astype(int)
    return table


def risk(table):
    logits = (table.age - 60) / 15 + abs(table.pulse - 75) / 10 + 0.5 * table.smoker - 3.4
    return expit(logits + 0.8 * (table.ward == "c") + table.crp.isna()).to_numpy()


def write_patients(root, tables):
    for index, table in enumerate(tables):
        Path(root, f"s{index}").mkdir(parents=True)
        table.to_csv(Path(root, f"s{index}/samples.csv"), index=False)
    return Path(root)
