"""The demo's data: shoulder exercises from a smartwatch (Burns et al., arXiv:1802.01489).

It ships in the `seglearn` package. Each subject's left and right wrist is a site.
"""

import hashlib
import io
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.values import Reading

_FILE = "seglearn/data/watch_dataset.npy"
_SHA256 = "eb122f23cdf06ef6bd6c6c5312958ec5cf9d038e2e6d457b8081662c75a42537"


def read_watch(reading: Reading) -> dict[str, Samples]:
    path = Path(str(distribution("seglearn").locate_file(_FILE)))
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != _SHA256:  # the file is a pickle: trust no other
        raise UserError(f"{path} is not the expected file. Reinstall seglearn==1.2.5.")
    data = np.load(io.BytesIO(content), allow_pickle=True).item()
    names = [
        f"subject-{subject:02}-{'right' if side else 'left'}"
        for subject, side in zip(data["subject"], data["side"], strict=True)
    ]
    sites = {}
    for name in sorted(set(names)):
        windows, labels, starts = [], [], []
        offset = 0
        for index in np.flatnonzero(np.array(names) == name):
            recording = data["X"][index]
            label = str(data["y_labels"][data["y"][index]])
            for start in range(0, len(recording) - reading.window + 1, reading.stride):
                windows.append(recording[start : start + reading.window])
                labels.append((label,))
                starts.append(offset + start)
            offset += len(recording)
        if not windows:
            raise UserError(f"No recording has {reading.window} rows. Set a smaller 'window'.")
        signal = np.array(windows)
        sites[name] = Samples(
            source=name,
            ids=[str(start) for start in starts],
            labels=list(labels),
            columns={
                "acc": Column.of_array(signal[..., :3]),
                "gyro": Column.of_array(signal[..., 3:]),
            },
            spans=np.array(starts)[:, None] + [0, reading.window],
        )
    return sites
