"""One site on made-up samples, which a test asks whatever it likes."""

from pathlib import Path
from unittest import mock

import numpy as np

from client_app.home import Home
from fedsift import protocol
from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from tests.support.data import CLASSES, waves

RUN = "0" * 16


def made_up_samples(secret=0):
    """`secret` changes the modality acc, and nothing else."""
    labels, rng = np.arange(24) % 3, np.random.default_rng(0)
    columns = {
        "acc": waves(np.random.default_rng(secret), labels, 2, 16) * (1 + secret),
        "gyro": waves(rng, labels, 2, 16),
        "lab": rng.normal(size=(24, 3)) + labels[:, None],
    }
    return Samples(
        source="site",
        ids=[*map(str, range(24))],
        labels=[(CLASSES[label],) for label in labels],
        columns={name: Column.of_array(array) for name, array in columns.items()},
        test=np.arange(24) >= 18,
    )


class AskedSite:
    def __init__(self, folder, samples, policy, name="site"):
        self.home = Home(name, Path(folder), policy, lambda _: samples, lambda *_: [])
        self.restart()

    def restart(self):
        self._in_memory = {}

    def ask(self, request):
        """The bytes that leave, by the same way as those of a Flower message."""
        from client_app.app import _answer

        with mock.patch.dict(
            _answer.__globals__, _sites=self._in_memory, home_of=lambda _: self.home
        ):
            return _answer(type(request), request.pack(), None)

    def describe(self, terms, run=RUN):
        request = protocol.Describe(run=run, terms=terms, founding=True)
        return protocol.Description.unpack(self.ask(request))
