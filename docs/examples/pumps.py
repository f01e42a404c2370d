"""Write made-up readings of four pumps in good order, and a later day of the first.

On that day its temperature creeps up, and for a while its flow drops.
"""

from pathlib import Path

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)


def readings(count: int, level: float) -> pd.DataFrame:
    load = rng.normal(level, 1, count)
    columns = {
        "current": 2 + 0.1 * load + rng.normal(0, 0.02, count),
        "flow": 32 + load + rng.normal(0, 0.3, count),
        "pressure": rng.normal(1.5, 0.05, count),
        "temperature": rng.normal(60 + level, 0.5, count),
    }
    return pd.DataFrame(columns).round(3)


for pump, count in enumerate([600, 600, 600, 25], 1):
    Path(f"pumps/pump-{pump}").mkdir(parents=True, exist_ok=True)
    readings(count, level=pump / 2).to_csv(f"pumps/pump-{pump}/samples.csv", index=False)

later = readings(1000, level=0.5)
later["temperature"] += np.linspace(0, 4, 1000).round(3)
later.loc[100:199, "flow"] -= 4
later.to_csv("later.csv", index=False)
