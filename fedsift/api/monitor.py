"""What the reader of `fedsift predict` should know, on stderr."""

import re
import sys
from collections import Counter, deque

from fedsift.common.words import printable
from fedsift.errors import UserError
from fedsift.inference.diagnosis import DRIFT, FAULT
from fedsift.inference.predictor import Predictions

_MIN_DRIFT_SAMPLES = 5
"""Fewer samples than this are not said to have drifted."""
_DRIFT_WINDOW = 50
"""On a stream, drift is judged by this many of the latest samples."""
_MAX_STREAM_NOTES = 100
TOO_OLD = "this model is too old to tell unfamiliar samples. `fedsift adapt` makes one that can."
_DRIFT_ADVICE = (
    "Check its units and how the sensor is worn. If it is as it should be, fit the model to it with"
    " `fedsift adapt`."
)
_CAUSE_RUN = 3
"""On a stream, an anomaly is reported once so many samples in a row share its channel and cause."""
_CAUSES = {FAULT: "jumped away from normal", DRIFT: "drifted slowly from normal"}


class Monitor:
    """Reports on stderr: notes on the data, samples that were left out, drift and anomalies."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._answered = 0
        self._unfamiliar = 0
        self._skipped = 0
        self._unfamiliar_by_modality: Counter[str] = Counter()
        self._recent_flags: deque[bool] = deque(maxlen=_DRIFT_WINDOW)
        self._drifted = False
        self._seen_notes: set[str] = set()
        self._anomalies: Counter[tuple[str, str]] | None = None
        """By channel and cause, if the model detects anomalies."""
        self._recent_anomalies: deque[tuple[str, str]] = deque(maxlen=_CAUSE_RUN)
        self._reported = "", ""

    def add(self, predictions: Predictions) -> None:
        for note in predictions.notes:
            self._say_once(note)
        for cause in predictions.skipped:
            _say(f"Left out: {cause}")
        flags = [] if predictions.unfamiliar is None else predictions.unfamiliar.tolist()
        self._answered += len(predictions.samples)
        self._unfamiliar += sum(flags)
        self._skipped += len(predictions.skipped)
        for modality, unfamiliar in predictions.unfamiliar_in.items():
            self._unfamiliar_by_modality[modality] += int(unfamiliar.sum())
        if predictions.causes:
            self._count_anomalies(predictions)
        elif self._live:
            self._watch_for_drift(flags)

    def close(self, detects_unfamiliar: bool) -> None:
        """Report the totals. Raises UserError if any sample was left out."""
        if not detects_unfamiliar:
            _say(f"Note: {TOO_OLD}")
        elif self._anomalies is not None:
            _say(f"{self._anomalies.total()} of {self._answered} samples are anomalies.")
            for (channel, cause), count in self._anomalies.most_common(5):
                _say(f"In {count}, '{channel}' has {_CAUSES[cause]}.")
        elif self._answered:
            self._sum_up_unfamiliar()
        if self._skipped:
            raise UserError(f"{self._skipped} could not be read, as above. The rest are answered.")

    def _sum_up_unfamiliar(self) -> None:
        line = f"{self._unfamiliar} of {self._answered} samples are unfamiliar"
        if self._unfamiliar:
            counts = self._unfamiliar_by_modality.most_common()
            where = ", ".join(f"{count} in '{name}'" for name, count in counts if count)
            line += f", unlike what the model learned from: {where}"
        _say(f"{line}.")
        if self._answered >= _MIN_DRIFT_SAMPLES and 2 * self._unfamiliar > self._answered:
            _say(f"The whole batch seems to have drifted. {_DRIFT_ADVICE}")

    def _count_anomalies(self, predictions: Predictions) -> None:
        findings = [*zip(predictions.channels, predictions.causes, strict=True)]
        self._anomalies = (self._anomalies or Counter()) + Counter(filter(any, findings))
        if not self._live:
            return
        for sample, finding in zip(predictions.samples, findings, strict=True):
            self._recent_anomalies.append(finding)
            if self._recent_anomalies.count(finding) == _CAUSE_RUN and finding != self._reported:
                channel, cause = self._reported = finding
                if cause:
                    _say(f"At {sample}, '{channel}' has {_CAUSES[cause]}.")

    def _say_once(self, note: str) -> None:
        """Print a note that is new. On a stream, other numbers in it do not make it new."""
        if self._live and len(self._seen_notes) >= _MAX_STREAM_NOTES:
            return
        key = re.sub(r"[\d.]+", "", note) if self._live else note
        if key not in self._seen_notes:
            self._seen_notes.add(key)
            _say(f"Note: {note}")

    def _watch_for_drift(self, flags: list[bool]) -> None:
        """Warn when most recent samples are unfamiliar, and not again until that has subsided."""
        self._recent_flags.extend(flags)
        if len(self._recent_flags) < _DRIFT_WINDOW:
            return
        share = sum(self._recent_flags) / _DRIFT_WINDOW
        if share > 0.5 and not self._drifted:
            _say(f"Most of the last {_DRIFT_WINDOW} samples are unfamiliar. {_DRIFT_ADVICE}")
            self._drifted = True
        elif share <= 0.2:
            self._drifted = False


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
