"""What a model expects of the data that it is given, so that none of that is guessed again."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from fedsift.schema import tables
from fedsift.values import Decision, ReadingPlan, Role, Shape

_CARRIED: tuple[Role, ...] = ("class", "sensor", "clock", "unused")
"""Of a site's plan, what neither the shapes nor the settings tell."""


@dataclass(frozen=True)
class Expected:
    shapes: Mapping[str, Shape]
    plan: ReadingPlan
    needs_labels: bool = False

    def decision(self, column: str) -> Decision | None:
        """The model's decision on this column, if it has one."""
        decision = self._by_column.get(column) or self._by_column.get(_joined(column))
        if decision is None:
            return None
        return decision.model_copy(update={"name": column, "reason": "the model says so"})

    def only(self, kind: str) -> str:
        """The model's one modality of this kind. Empty if it has none, or several."""
        names = [name for name, shape in self.shapes.items() if shape.kind == kind]
        return names[0] if len(names) == 1 else ""

    @cached_property
    def _by_column(self) -> dict[str, Decision]:
        return {each.name: each for each in reversed(self.plan.decisions) if each.is_column}


def plan_for(shapes: Mapping[str, Shape], own: ReadingPlan) -> ReadingPlan:
    """The plan of a model with these modalities. `own` is that of the site, if it has one."""
    inputs = [decision for name, shape in shapes.items() for decision in _inputs(name, shape)]
    counts = Counter(decision.name for decision in inputs if decision.role == "channel")
    clear = [each for each in inputs if each.role != "channel" or counts[each.name] == 1]
    return own.but(decisions=[*clear, *own.having(*_CARRIED)])


def _inputs(modality: str, shape: Shape) -> Iterator[Decision]:
    if shape.flexible:
        for column, positions in tables.by_column(shape.channels).items():
            has_categories = tables.category_of(shape.channels[positions[-1]])
            role: Role = "categories" if has_categories else "numbers"
            yield Decision(role=role, name=column, modality=modality)
        return
    if shape.kind == "signal" and shape.named:
        for channel in shape.channels:
            yield Decision(role="channel", name=channel, modality=modality, channel=channel)
    yield Decision(role=shape.kind, name=modality, modality=modality)


def _joined(column: str) -> str:
    return re.sub(r"[ \-]+", "_", column)
