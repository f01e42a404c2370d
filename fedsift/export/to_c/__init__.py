"""A model of signals or tables as one C99 file and its header.

compact.py   cuts the model down, and program.py writes that as calls into runtime.c
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedsift.common import files
from fedsift.common.words import percent, size
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.export.to_c.compact import DETAILS, Detail, compact
from fedsift.export.to_c.header import SIGNATURE, header_text
from fedsift.export.to_c.program import program_of
from fedsift.export.to_c.source import Source
from fedsift.inference.deciding import Decider
from fedsift.inference.predictor import answer
from fedsift.models.experts import TrainedNetwork
from fedsift.models.fusion import Blend
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model

USUAL_SIZE = 100_000
"""Unless a size is asked for, a model is cut towards this, as far as that hardly changes it."""


def check(model: Model, path: Path) -> None:
    for name, shape in model.shapes.items():
        if shape.kind not in ("signal", "table"):
            other = " Export it to ONNX." if shape.kind == "image" else ""
            raise UserError(
                f"'{name}' is {shape.kind}, which needs a pretrained embedder of many megabytes."
                f" Only signals and tables can be exported to C.{other}"
            )
    for branch in model.branches:
        if isinstance(branch.encoder, TrainedNetwork) or len(branch.modalities) > 1:
            raise UserError(
                "This model has a trained network, and C has no such layers. Train it with sift or"
                " with encoder=head, or export it to ONNX."
            )
    if not re.fullmatch(r"[\w .+-]+", path.name):
        raise UserError(f"{path.name} cannot stand in an #include. Use letters, digits, - and _.")


def write(
    model: Model, path: Path, flash: int | None, samples: Samples, are_real: bool
) -> Iterator[str]:
    """Write the finest version that fits, and say what it needs and how it does on `samples`."""
    detail, small, source = _fitted(model, flash, model.inputs(samples))
    header = path.with_suffix(".h")
    includes = f'#include "{header.name}"\n\n#include <math.h>\n#include <stdint.h>\n\n'
    files.write(header, header_text(model))
    files.write(path, includes + source.text(SIGNATURE))

    yield f"Wrote {path} and {header}."
    yield f"It needs about {size(source.flash)} of flash and {size(source.ram)} of RAM."
    yield _in_words(detail)
    yield _cost(model, small, samples, are_real)
    for name, shape in model.shapes.items():
        if shape.ragged:
            yield f"In C, '{name}' has {shape.length} steps. Cut or resample longer ones to that."


def _fitted(model: Model, flash: int | None, examples: Inputs) -> tuple[Detail, Model, Source]:
    smallest = np.inf
    for detail in _safe_details(model) if flash is None else DETAILS:
        small = compact(model, detail, examples)
        source = program_of(small)
        smallest = min(smallest, source.flash)
        if source.flash <= (USUAL_SIZE if flash is None else flash):
            break
    if flash is not None and smallest > flash:
        raise UserError(
            f"The model needs {size(smallest)} of flash at the least. Raise --size, or train it on"
            " fewer modalities."
        )
    return detail, small, source


def _safe_details(model: Model) -> list[Detail]:
    """Classes that only other sites have labelled vary in many more directions than its own."""
    lacks_classes = isinstance(model.fusion, Blend) and model.fusion.keeps_share
    return [detail for detail in DETAILS if detail.rank >= (96 if lacks_classes else 32)]


def _in_words(detail: Detail) -> str:
    if detail == DETAILS[0]:
        return "It is the whole model, with weights of 16 bits."
    cuts = [f"large matrices to {detail.bits} bits", f"covariances to {detail.rank} directions"]
    if detail.tree_share < 1:
        cuts.append(f"any trees to {100 * detail.tree_share:g} %")
    ending = "" if detail.has_wide else " Signals' wide features are left out."
    return f"It cuts {', '.join(cuts)}.{ending}"


def _cost(model: Model, small: Model, samples: Samples, are_real: bool) -> str:
    whole, cut = (answer(version, samples, Decider(version)) for version in (model, small))
    if whole.labels:
        same = np.mean(np.array(whole.labels) == cut.labels)
        finding = f"{percent(float(same))} get the same answer as from the whole model"
    else:
        name = next(iter(whole.estimates))
        gap = np.abs(whole.estimates[name] - cut.estimates[name]).mean()
        finding = f"the {name} is {gap:.2g} off that of the whole model, on average"
    if are_real:
        return f"Of {len(samples)} samples, {finding}."
    return f"Of {len(samples)} made-up samples, {finding}. To check on real ones, give --data."
