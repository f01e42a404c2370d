"""A model as one ONNX file, from raw input to probabilities. Needs `onnx` and `onnxruntime`."""

import json
from pathlib import Path

import numpy as np

from fedsift.common import files
from fedsift.common.records import Array
from fedsift.data.reading.memory import read_memory
from fedsift.errors import UserError
from fedsift.export.model import OUTPUTS, PROBABILITIES, graph_of
from fedsift.inference.deciding import Decider
from fedsift.inference.predictor import answer
from fedsift.models.model import Model
from fedsift.schema import frame
from fedsift.storage.models import open_model

_LARGEST_FILE = 2**31 - 2**20
_TOLERANCE = 0.02


def export(folder: Path, path: Path) -> int:
    """Write the model in `folder` to `path`, and return the file's size."""
    model = open_model(folder)
    if model.reading.task:
        raise UserError(f"Only classifiers can be exported, and this is {model.reading.task}.")
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise UserError(f"{path} is no name for an ONNX file. Give one that ends in .onnx.")
    for name, shape in model.shapes.items():
        if shape.kind in ("text", "audio"):
            raise UserError(
                f"'{name}' is {shape.kind}, which cannot be exported: its tokenizer or spectrogram"
                f" is not part of a network. Run the study again with ignore={name}, or use Python."
            )
        if name in OUTPUTS or name.startswith("/"):
            raise UserError(f"A modality named '{name}' cannot be exported. Rename it in the data.")
    exported = graph_of(model).model(_metadata(model))
    if exported.ByteSize() > _LARGEST_FILE:
        raise UserError("The model is over the limit of 2 GiB for one ONNX file.")
    content = exported.SerializeToString()
    _verify(model, content)
    files.write(path, content)
    return len(content)


def _metadata(model: Model) -> dict[str, str]:
    inputs = {
        name: shape.model_dump(include={"kind", "channels", "rate", "unit"}, exclude_defaults=True)
        for name, shape in model.shapes.items()
    }
    metadata = {
        "classes": model.schema_.classes,
        "multi_label": model.schema_.multi_label,
        "inputs": inputs,
    }
    return {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}


def _verify(model: Model, content: bytes) -> None:
    """Compare the file with the model on made-up samples.

    A user's own module may branch in ways that tracing cannot follow.
    """
    import onnxruntime

    given = {name: _made_up(model, name) for name in model.modalities}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    (exported,) = session.run([PROBABILITIES], given)

    exact = model.but(reading=model.reading.but(precision="float32"))
    samples = read_memory(given, exact.reading, exact.expected())
    expected = answer(exact, samples, Decider(exact)).probabilities
    if not np.median(np.abs(exported - expected).max(axis=1)) <= _TOLERANCE:
        raise UserError(
            f"The encoder '{model.origin.terms.training.encoder}' or the embedder answers"
            " differently in ONNX, so the model cannot be exported."
        )


def _made_up(model: Model, name: str) -> Array:
    """Three random samples of a modality."""
    shape = model.shapes[name]
    rng = np.random.default_rng(0)
    if shape.kind == "image":
        return rng.integers(30, 226, (3, 6, 6, 3)).repeat(8, 1).repeat(8, 2).astype("f4")
    steps = [shape.length] if shape.kind == "signal" else []
    values = rng.normal(size=(3, *steps, len(shape.channels)))
    if scale := model.schema_.moments.get(name):
        values = values * frame.deviation(scale) + scale.mean
    return values.astype("f4")
