"""Write a made-up export of three hospitals' patients, each hospital's part, and later patients."""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)


def patients(hospital: str, count: int) -> pd.DataFrame:
    age, smoker = rng.normal(64, 11, count), rng.random(count) < 0.3
    stage = rng.choice(["I", "II", "III"], count, p=[0.5, 0.3, 0.2])
    creatinine = rng.lognormal(0, 0.3, count)
    score = (age - 64) / 14 + 0.5 * smoker + 0.5 * (stage == "II") + (stage == "III") + creatinine
    days_to_death = rng.exponential(9000 / np.exp(score))
    days_followed = rng.uniform(365, 1500, count)
    return pd.DataFrame(
        {
            "hospital": hospital,
            "age": age.round(),
            "sex": rng.choice(["female", "male"], count),
            "smoker": np.where(smoker, "yes", "no"),
            "stage": stage,
            "creatinine": np.where(rng.random(count) < 0.1, np.nan, creatinine.round(2)),
            "died_in_a_year": (days_to_death <= 365).astype(int),
            "died": (days_to_death <= days_followed).astype(int),
            "days": np.ceil(np.minimum(days_to_death, days_followed)),
            "stay": np.ceil(rng.gamma(4, np.exp(score / 3))),
        }
    )


tables = {
    "north": patients("north", 900),
    "south": patients("south", 700),
    "east": patients("east", 400),
}
pd.concat(tables.values()).to_csv("export.csv", index=False)
Path("hospitals").mkdir(exist_ok=True)
for name, table in tables.items():
    table.to_csv(f"hospitals/{name}.csv", index=False)
patients("west", 500).to_csv("later-patients.csv", index=False)
