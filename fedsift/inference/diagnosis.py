"""What a detector of anomalies says beside its score: where each lies, and how it came about."""

import numpy as np

from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.models.stack import Alarm
from fedsift.models.unfamiliar.causes import RecentLevel, channels_off

FAULT, DRIFT = "fault", "drift"


class Diagnosis:
    """It takes samples to come in the order of time, and remembers their level between calls."""

    def __init__(self, model: Model) -> None:
        self._model = model
        watched = model.modalities if isinstance(model.fusion, Alarm) else []
        self._levels = {name: RecentLevel(model.detectors[name], name) for name in watched}

    def of(self, inputs: Inputs) -> tuple[list[str], list[str]]:
        """Each sample's channel and cause: empty if it is normal. Other tasks have none."""
        if not self._levels:
            return [], []
        model, rows = self._model, np.arange(len(inputs.samples))
        scores = np.array(
            [model.detectors[name].scores(inputs, name, rows) for name in self._levels]
        )
        jumped = np.array([level.jumped(inputs) for level in self._levels.values()])
        is_fault = (jumped & (scores > 1)).any(axis=0)
        # Where one modality has jumped and another has drifted, it is the first that matters.
        worst = np.where(jumped | ~is_fault, scores, 0).argmax(axis=0)
        is_anomaly = scores.max(axis=0) > 1

        channels = np.full(len(rows), "", object)
        for index, name in enumerate(self._levels):
            blamed = np.flatnonzero(is_anomaly & (worst == index))
            if len(blamed):
                channels[blamed] = channels_off(model.detectors[name], inputs, name, blamed)
        causes = np.select([is_fault, is_anomaly], [FAULT, DRIFT], "")
        return channels.tolist(), causes.tolist()
