"""Write four wearers' recordings, from the demo's smartwatch data (Burns et al., arXiv:1802.01489).

The first three have labelled four of the seven exercises each, and the last has labelled none.
"""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pandas as pd

file = distribution("seglearn").locate_file("seglearn/data/watch_dataset.npy")
source = np.load(str(file), allow_pickle=True).item()
columns = [f"{sensor}_{axis}" for sensor in ("acc", "gyro") for axis in "xyz"]
for at in np.flatnonzero((source["subject"] <= 4) & (source["side"] == 1)):
    wearer, exercise = source["subject"][at], source["y"][at]
    recording = pd.DataFrame(source["X"][at], columns=columns)
    recording.insert(0, "time (s)", np.arange(len(recording)) / 50)
    name = source["y_labels"][exercise]
    if wearer < 4 and (exercise - 2 * wearer) % 7 < 4:
        recording["label"] = name
    Path(f"wearers/watch-{wearer}").mkdir(parents=True, exist_ok=True)
    recording.to_csv(f"wearers/watch-{wearer}/session-{name}.csv", index=False)
