"""A model as one ONNX file, from raw input to answers. Needs `onnx` and `onnxruntime`."""

import json
from pathlib import Path

import numpy as np

from fedsift.common import files
from fedsift.common.words import size
from fedsift.data.reading.memory import read_memory
from fedsift.errors import UserError
from fedsift.export.interface import made_up, outputs_of
from fedsift.export.to_onnx.model import FLAGS, graph_of
from fedsift.inference.predictor import conformed
from fedsift.models.model import Model
from fedsift.models.stack import Hazard

_LARGEST_FILE = 2**31 - 2**20
_TOLERANCE = 0.02


def write(model: Model, path: Path) -> str:
    """Returns what its user should know."""
    for name, shape in model.shapes.items():
        if shape.kind in ("text", "audio"):
            raise UserError(
                f"'{name}' is {shape.kind}, which cannot be exported: its tokenizer or spectrogram"
                f" is not part of a network. Run the study again with ignore={name}, or use Python."
            )
        if name in (*outputs_of(model), *FLAGS) or name.startswith("/"):
            raise UserError(f"A modality named '{name}' cannot be exported. Rename it in the data.")
    exported = graph_of(model).model(_metadata(model))
    if exported.ByteSize() > _LARGEST_FILE:
        raise UserError("The model is over the limit of 2 GiB for one ONNX file.")
    content = exported.SerializeToString()
    _verify(model, content)
    files.write(path, content)
    return f"Wrote {path}: {size(len(content))}."


def _metadata(model: Model) -> dict[str, str]:
    inputs = {
        name: shape.model_dump(include={"kind", "channels", "rate", "unit"}, exclude_defaults=True)
        for name, shape in model.shapes.items()
    }
    metadata: dict[str, object] = {
        "task": model.reading.task or "classification",
        "classes": model.classes,
        "multi_label": model.schema_.multi_label,
        "inputs": inputs,
    }
    if isinstance(model.fusion, Hazard):
        metadata["times"] = model.fusion.times.tolist()
        metadata["hazards"] = model.fusion.hazards.tolist()
    return {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}


def _verify(model: Model, content: bytes) -> None:
    """Compare the file with the model on made-up samples.

    A user's own module may branch in ways that tracing cannot follow.
    """
    import onnxruntime

    given = made_up(model, 3)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    (exported,) = session.run(outputs_of(model)[:1], given)

    exact = model.but(reading=model.reading.but(precision="float32"))
    samples = conformed(read_memory(given, exact.reading, exact.expected()), exact)
    expected = exact.outputs(exact.inputs(samples), np.arange(len(samples)))
    gaps = np.abs(exported.reshape(len(samples), -1) - expected[:, : len(model.classes) or 1])
    if not np.median(gaps.max(axis=1)) <= _TOLERANCE * max(np.abs(expected).max(), 1):
        raise UserError(
            f"The encoder '{model.origin.terms.training.encoder}' or the embedder answers"
            " differently in ONNX, so the model cannot be exported."
        )
