"""`fedsift predict`: CSV on stdout, and what its reader should know on stderr."""

import re
import sys
from collections import Counter, deque
from collections.abc import Iterable
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from fedsift.common import files
from fedsift.common.words import printable
from fedsift.data.reading.forms import read_site
from fedsift.data.reading.live import read_live
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.inference.deciding import Decider, Shares
from fedsift.inference.predictor import Predictions, answer, reading_of
from fedsift.models.model import Model

_BATCH, _RECENT = 5, 50
"""Drift is spoken of from the first many samples on. On a stream it goes by the latest."""
_OLD = "this model is too old to tell unfamiliar samples. `fedsift adapt` makes one that can."


def predict(folder: Path, data: str, flag: bool, threshold: Shares, prevalence: Shares) -> None:
    """`data` is a path, or '-' for stdin. What cannot be read is an error after the rest."""
    model = Model.open(folder)
    decider, reading = Decider(model, threshold, prevalence), reading_of(model)
    if flag and not model.familiar:
        raise UserError(f"--flag cannot be used: {_OLD}")
    batches: Iterable[Samples]
    if data == "-":
        batches = read_live(cast(BufferedIOBase, sys.stdin.buffer), reading, model.shapes)
    else:
        batches = [read_site(Path(data), reading, model.shapes)]
    account = _Account(live=data == "-")
    header = [["sample", "prediction", *model.schema_.classes, *["unfamiliar"] * flag]]
    try:
        for samples in batches:
            found = answer(model, samples, decider, skip=True)
            if found.samples:
                sys.stdout.buffer.write(files.csv_text([*header, *_rows(found, flag)]).encode())
                sys.stdout.buffer.flush()
                header = []
            account.add(found)
    except KeyboardInterrupt:
        if data != "-":
            raise
    account.close(bool(model.familiar))


def _rows(found: Predictions, flag: bool) -> Iterable[list[object]]:
    for at, shares in enumerate(found.probabilities.tolist()):
        last = [int(found.unfamiliar[at])] if flag and found.unfamiliar is not None else []
        yield [found.samples[at], found.labels[at], *(round(p, 6) for p in shares), *last]


class _Account:
    def __init__(self, live: bool) -> None:
        self._live, self._drifted = live, False
        self._counts: Counter[str] = Counter()
        self._modalities: Counter[str] = Counter()
        self._recent: deque[bool] = deque(maxlen=_RECENT)
        self._said: set[str] = set()

    def add(self, found: Predictions) -> None:
        for note in found.notes:
            kind = re.sub(r"[\d.]+", "", note) if self._live else note
            if kind not in self._said and (len(self._said) < 100 or not self._live):
                self._said.add(kind)
                _say(f"Note: {note}")
        for cause in found.skipped:
            _say(f"Left out: {cause}")
        flags = [] if found.unfamiliar is None else found.unfamiliar.tolist()
        self._counts.update(all=len(found.samples), odd=sum(flags), skipped=len(found.skipped))
        self._modalities.update({m: int(each.sum()) for m, each in found.unfamiliar_in.items()})
        self._recent.extend(flags)
        if self._live and len(self._recent) == _RECENT:
            share = sum(self._recent) / _RECENT
            if share > 0.5 and not self._drifted:
                _say(f"Most of the last {_RECENT} samples are unfamiliar. {_DRIFT}")
            self._drifted = share > (0.2 if self._drifted else 0.5)

    def close(self, can_tell: bool) -> None:
        every, odd, skipped = (self._counts[key] for key in ("all", "odd", "skipped"))
        where = ", ".join(f"{n} in '{name}'" for name, n in self._modalities.most_common() if n)
        if not can_tell:
            _say(f"Note: {_OLD}")
        elif every:
            unlike = f", unlike what the model learned from: {where}" * bool(odd)
            _say(f"{odd} of {every} samples are unfamiliar{unlike}.")
        if every >= _BATCH and 2 * odd > every:
            _say(f"The whole batch seems to have drifted. {_DRIFT}")
        if skipped:
            raise UserError(f"{skipped} could not be read, as above. The rest are answered.")


_DRIFT = (
    "Check its units and how the sensor is worn. If it is as it should be, fit the model to it with"
    " `fedsift adapt`."
)


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)
