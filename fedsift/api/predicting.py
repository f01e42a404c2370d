"""`fedsift predict`: CSV on stdout, and what its reader should know on stderr."""

import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from fedsift.common import files
from fedsift.common.words import printable, printable_lines
from fedsift.data.reading.live import read_live
from fedsift.data.reading.sites import read_site
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.inference.deciding import Decider, Shares
from fedsift.inference.predictor import Predictions, answer, reading_of
from fedsift.storage.models import open_model

_MIN_DRIFT_SAMPLES = 5
"""Fewer samples than this are not said to have drifted."""
_DRIFT_WINDOW = 50
"""On a stream, drift is judged by this many of the latest samples."""
_MAX_STREAM_NOTES = 100
_TOO_OLD = "this model is too old to tell unfamiliar samples. `fedsift adapt` makes one that can."
_DRIFT_ADVICE = (
    "Check its units and how the sensor is worn. If it is as it should be, fit the model to it with"
    " `fedsift adapt`."
)


def predict(
    folder: Path, data: str, flag: bool, threshold: Shares, prevalence: Shares, at: Sequence[float]
) -> None:
    """Print a CSV row for each sample in `data`, which is a path, or '-' for stdin.

    Samples that cannot be read raise a UserError, but only once the rest are answered.
    """
    model = open_model(folder)
    decider, reading = Decider(model, threshold, prevalence, at), reading_of(model)
    if flag and not model.detectors:
        raise UserError(f"--flag cannot be used: {_TOO_OLD}")
    live = data == "-"
    batches: Iterable[Samples]
    if live:
        batches = read_live(cast(BufferedIOBase, sys.stdin.buffer), reading, model.expected())
    else:
        batches = [read_site(Path(data), reading, model.expected())]
    monitor = _Monitor(live)
    has_header = False
    try:
        for samples in batches:
            predictions = answer(model, samples, decider, skip=True)
            if predictions.samples:
                header = [] if has_header else [_header(model.classes, predictions, flag)]
                print_csv([*header, *_rows(predictions, flag)])
                has_header = True
            monitor.add(predictions)
    except KeyboardInterrupt:
        if not live:
            raise
    monitor.close(bool(model.detectors))


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    text = files.csv_text(rows)
    if sys.stdout.isatty():
        text = printable_lines(text.replace("\r\n", "\n"))
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _header(classes: list[str], predictions: Predictions, flag: bool) -> list[str]:
    answers = ["prediction", *classes] if classes else [*predictions.estimates]
    return ["sample", *answers, "unfamiliar"] if flag else ["sample", *answers]


def _rows(predictions: Predictions, flag: bool) -> Iterable[list[object]]:
    for index, probabilities in enumerate(predictions.probabilities.tolist()):
        row: list[object] = [predictions.samples[index], *predictions.labels[index : index + 1]]
        row += [round(probability, 6) for probability in probabilities]
        row += [float(f"{column[index]:.9g}") for column in predictions.estimates.values()]
        if flag and predictions.unfamiliar is not None:
            row.append(int(predictions.unfamiliar[index]))
        yield row


class _Monitor:
    """Reports on stderr: notes on the data, samples that were left out, and drift."""

    def __init__(self, live: bool) -> None:
        self._live = live
        self._answered = 0
        self._unfamiliar = 0
        self._skipped = 0
        self._unfamiliar_by_modality: Counter[str] = Counter()
        self._recent_flags: deque[bool] = deque(maxlen=_DRIFT_WINDOW)
        self._drifted = False
        self._seen_notes: set[str] = set()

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
        if self._live:
            self._watch_for_drift(flags)

    def close(self, detects_unfamiliar: bool) -> None:
        """Report the totals. Raises UserError if any sample was left out."""
        if not detects_unfamiliar:
            _say(f"Note: {_TOO_OLD}")
        elif self._answered:
            line = f"{self._unfamiliar} of {self._answered} samples are unfamiliar"
            if self._unfamiliar:
                counts = self._unfamiliar_by_modality.most_common()
                where = ", ".join(f"{count} in '{name}'" for name, count in counts if count)
                line += f", unlike what the model learned from: {where}"
            _say(f"{line}.")
        if self._answered >= _MIN_DRIFT_SAMPLES and 2 * self._unfamiliar > self._answered:
            _say(f"The whole batch seems to have drifted. {_DRIFT_ADVICE}")
        if self._skipped:
            raise UserError(f"{self._skipped} could not be read, as above. The rest are answered.")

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
