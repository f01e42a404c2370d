"""Each input's part in an answer, as Shapley values (Lundberg and Lee, arXiv:1705.07874).

A model of one table is explained by its columns, each against its mean. Any other is explained by
its modalities, each against being absent. The parts add up to the answer less the usual one.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.data.samples import Samples
from fedsift.models.fusion import Evidence
from fedsift.models.model import Model
from fedsift.schema import events, tables

ORDERS = 4
"""In which the inputs are switched on, each also in reverse. For an additive model one is exact."""
_LEAST_CHANCE = 1e-7

Outputs = Callable[[Array], Array]
"""A model's, given which inputs are on."""


class Parts(NamedTuple):
    names: list[str]
    of: list[str]
    """What is explained of each sample, such as the log odds of a class."""
    usual: Array
    values: Array
    """(samples, inputs)"""


def parts_of(model: Model, samples: Samples) -> Parts:
    (modality, *others), shapes = model.modalities, model.shapes
    by_column = not others and shapes[modality].flexible and modality in model.schema_.moments
    names, outputs = (_by_column if by_column else _by_modality)(model, samples)
    of, score = _scoring(model, outputs(np.ones(len(names), bool)))

    usual = score(outputs(np.zeros(len(names), bool)))
    values, rng = np.zeros((len(samples), len(names))), generator(0, "parts")
    for _ in range(ORDERS):
        permutation = rng.permutation(len(names))
        for order in (permutation, permutation[::-1]):
            is_on, before = np.zeros(len(names), bool), usual
            for index in order:
                is_on[index] = True
                after = score(outputs(is_on))
                values[:, index] += (after - before) / (2 * ORDERS)
                before = after
    return Parts(names, of, usual, values)


def _by_column(model: Model, samples: Samples) -> tuple[list[str], Outputs]:
    (modality,), rows = model.modalities, np.arange(len(samples))
    table, means = model.inputs(samples).column(modality), model.schema_.moments[modality].mean
    columns = tables.by_column(table.channels)

    def outputs(is_on: Array) -> Array:
        values = table.values.copy()
        for positions in compress(columns.values(), ~is_on):
            values[:, positions] = means[positions]
        mixed = replace(samples, columns={modality: replace(table, values=values)})
        return model.outputs(model.inputs(mixed), rows)

    return [*columns], outputs


def _by_modality(model: Model, samples: Samples) -> tuple[list[str], Outputs]:
    logits, present = model.evidence(model.inputs(samples), np.arange(len(samples)))
    names = [" + ".join(branch.modalities) for branch in model.branches]
    return names, lambda is_on: model.fusion.outputs(Evidence(logits, present & is_on))


def _scoring(model: Model, answers: Array) -> tuple[list[str], Callable[[Array], Array]]:
    """What is explained: a number, a risk, or the log odds of the event or the likeliest class."""
    schema, rows = model.schema_, np.arange(len(answers))
    if task := model.reading.task:
        return ["prediction" if task == "regression" else "risk"] * len(rows), lambda given: given[
            :, 0
        ]
    chosen = answers.argmax(axis=1)
    if schema.has_two_classes:
        chosen[:] = events.position_of_event(schema.classes, model.reading.event)

    def log_odds(given: Array) -> Array:
        return np.asarray(
            logit(given[rows, chosen].astype("f8").clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE))
        )

    return [f"log odds of {schema.classes[index]}" for index in chosen], log_odds
