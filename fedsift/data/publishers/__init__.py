"""Public data sets in their publishers' layouts, each recognised by a file that only it has."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedsift.data.publishers import images, sensors, speech
from fedsift.data.samples import Samples
from fedsift.values import Reading

DataSet = Samples | dict[str, Samples]
"""A pooled data set, or its natural sites."""


class Published(NamedTuple):
    read: Callable[[Reading], DataSet]
    sites: int
    """Into how many sites the papers split it, if it is pooled."""


_LAYOUTS: list[tuple[str, Callable[[Path, Reading], DataSet], int]] = [
    ("benign/benign (*)_mask.png", images.busi, 20),
    ("images/aca_bd", images.lunghist700, 20),
    ("val/n01440764", images.imagenette, 30),
    ("roof_fine_train.json", images.dfc23, 0),
    ("train/Inertial Signals", sensors.uci_har, 0),
    ("a01/p1/s01.txt", sensors.dsa, 0),
    ("ptbxl_database.csv", sensors.ptb_xl, 0),
    ("*_streamLog_actionNet-wearables_S*.hdf5", sensors.actionsense, 0),
    ("train_sent_emo.csv", speech.meld, 0),
    ("train/train_sent_emo.csv", speech.meld, 0),
]
"""A pattern that marks a layout, its reader, and `Published.sites`."""


def recognise(root: Path) -> Published | None:
    """The reader for `root`, or for the only folder in it, as an archive unpacks."""
    if not root.is_dir():
        return None
    folders = [path for path in root.iterdir() if path.is_dir() and path.name != "__MACOSX"]
    bases = [root, *folders] if len(folders) == 1 else [root]
    for base in bases:
        for marker, read, sites in _LAYOUTS:
            if any(base.glob(marker)):
                return Published(partial(read, base), sites)
    return None
