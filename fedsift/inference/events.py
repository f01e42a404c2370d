"""From an answer for each sample to events: stretches of one answer, with a start and an end.

The stretches are the best path through the answers, where each change has a cost (Viterbi). An
event is given once all paths agree on its end, so a stream gives the same events as a file.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from fedsift.data.numbering import Numbered
from fedsift.data.samples import Samples

LEAST_CHANCE = 0.01
"""No one sample can rule an answer out."""
CHANGE_COST = 4.0
"""In nats. An event within another must be sure for about two whole windows."""
LONGEST_WAIT = 200
"""In samples. After that the best path is taken as it stands."""


class Place(NamedTuple):
    """Where a sample lies. Samples that are no windows are placed by their ids."""

    recording: str
    start: Any
    end: Any


@dataclass
class Event:
    recording: str
    start: Any
    end: Any
    prediction: str


def places_of(samples: Samples) -> list[Place]:
    """A recording is named only if there are several."""
    if samples.times is None:
        return [Place("", name, name) for name in samples.ids]
    ids = samples.ids
    if isinstance(ids, Numbered) and len(ids.stems) > 1:
        recordings = [name.rpartition(":")[0] for name in ids]
    else:
        recordings = [""] * len(ids)
    return [Place(name, *ends) for name, ends in zip(recordings, samples.times, strict=True)]


def chance_of_anomaly(score: float) -> float:
    """One half at the limit, so that a score that hovers there starts no events."""
    return 1 - 1 / (1 + min(score, 1e6) ** 3)


class Smoother:
    def __init__(self, stride: float) -> None:
        """`stride` is the distance between samples, in their own length."""
        self._stride = stride
        self._waiting: list[Place] = []
        self._paths: dict[str, tuple[float, list[str]]] = {}
        """For each answer, the best path through the waiting samples to it, with its score."""
        self._open: Event | None = None
        self._last: Place | None = None

    def add(self, place: Place, chances: Mapping[str, float]) -> Iterator[Event]:
        """Take the next sample's probabilities, and yield the events that have now ended."""
        if self._last and not self._follows(self._last, place):
            yield from self.close()
        self._last = place
        self._waiting.append(place)
        best_score, best_path = max(self._paths.values(), default=(0.0, []))
        for answer in dict.fromkeys([*self._paths, *chances]):
            changed = -CHANGE_COST, best_path
            score, path = self._paths.get(answer, (-math.inf, []))
            score, path = max((score - best_score, path), changed)
            evidence = math.log(max(chances.get(answer, 0), LEAST_CHANCE))
            self._paths[answer] = score + min(self._stride, 1) * evidence, [*path, answer]

        if len(self._waiting) > LONGEST_WAIT:
            best = max(self._paths, key=self._paths.__getitem__)
            self._paths = {best: self._paths[best]}
        while self._waiting and len({path[0] for _, path in self._paths.values()}) == 1:
            (answer,) = {path.pop(0) for _, path in self._paths.values()}
            yield from self._settle(self._waiting.pop(0), answer)

    def close(self) -> Iterator[Event]:
        """End the recording, and yield its last events."""
        _, path = max(self._paths.values(), default=(0.0, []))
        for place, answer in zip(self._waiting, path, strict=True):
            yield from self._settle(place, answer)
        if self._open:
            yield self._open
        self._waiting, self._paths, self._open, self._last = [], {}, None, None

    def _settle(self, place: Place, answer: str) -> Iterator[Event]:
        event, start = self._open, place.start
        if event and event.prediction == answer:
            event.end = place.end
            return
        if event:
            if not isinstance(start, str) and start < event.end:  # the two windows overlap
                event.end = start = _halfway(start, event.end)
            yield event
        self._open = Event(place.recording, start, place.end, answer)

    def _follows(self, before: Place, place: Place) -> bool:
        """Whether they are of one recording, with no pause between them."""
        if isinstance(place.start, str):
            return True
        if place.recording != before.recording or place.start < before.start:
            return False
        longest_step = (before.end - before.start) * 2 * (1 + self._stride)
        return bool(place.start - before.start <= longest_step)


def in_words(event: Event) -> list[object]:
    """The row that `predict --events` writes."""
    ends = [_time_text(time) for time in (event.start, event.end)]
    return [
        *(f"{event.recording}:{end}" if event.recording else end for end in ends),
        event.prediction,
    ]


def _halfway(first: Any, second: Any) -> Any:
    gap = second - first
    return first + (gap // 2 if isinstance(gap, int) else gap / 2)


def _time_text(time: Any) -> str:
    if isinstance(time, datetime):
        return time.isoformat(" ")
    return f"{time:.15g}" if isinstance(time, float) else str(time)
