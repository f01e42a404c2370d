"""A model as one ONNX file, from raw input to probabilities. Needs `onnx` and `onnxruntime`."""

import json
from pathlib import Path

import numpy as np
from onnx import TensorProto

from fedsift.common import files
from fedsift.common.records import Array
from fedsift.data.reading.memory import read_memory
from fedsift.errors import UserError
from fedsift.export import experts, fusion
from fedsift.export.graph import FLOAT, Graph, Value
from fedsift.export.inputs import Input
from fedsift.inference.deciding import Decider
from fedsift.inference.predictor import answer
from fedsift.models.encoders import ON_EMBEDDINGS, Encoder, encoders
from fedsift.models.fusion import ENCODER
from fedsift.models.head import Head
from fedsift.models.model import Model
from fedsift.models.sift import Blend
from fedsift.schema import frame

OUTPUTS = "probabilities", "unfamiliar", "unfamiliar_in"
_LARGEST = 2**31 - 2**20
_TOLERANCE = 0.02


def export(folder: Path, path: Path) -> int:
    """Returns the file's size."""
    model = Model.open(folder)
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
    whole = _graph(model).model(_about(model))
    if whole.ByteSize() > _LARGEST:
        raise UserError("The model is over the limit of 2 GiB for one ONNX file.")
    content = whole.SerializeToString()
    _verify(model, content)
    files.write(path, content)
    return len(content)


def _graph(model: Model) -> Graph:
    graph, schema, classes = Graph(), model.schema_, len(model.schema_.classes)
    read = {name: Input(graph, model, name) for name in model.modalities}
    evidence = []
    for at, each in enumerate(encoders(model.plan, schema, model.modalities, model.round)):
        present = graph.op("Max", *(read[m].present for m in each.modalities if m in read))
        unused = isinstance(model.fusion, Blend) and not model.fusion.weights[at, ENCODER]
        logits = [present * np.zeros(classes) if unused else _encoded(each, model, read)]
        if own := model.experts.get(each.name):
            logits += experts.logits(own, read[each.name], schema.labelling, classes)
        evidence.append(fusion.Evidence(logits, present))
    graph.output(OUTPUTS[0], fusion.probabilities(model.fusion, evidence), FLOAT, ["n", classes])
    if model.familiar:
        flags = graph.joined([experts.unfamiliar(model.familiar[m], read[m]) for m in read])
        nothing = graph.op("Max", *(each.present for each in read.values())) * -1.0 + 1.0
        either = graph.joined([flags, nothing]).reduced("Max", keep=False)
        graph.output(OUTPUTS[1], either > 0.0, TensorProto.BOOL, ["n"])
        graph.output(OUTPUTS[2], flags > 0.0, TensorProto.BOOL, ["n", len(read)])
    return graph


def _encoded(encoder: Encoder, model: Model, read: dict[str, Input]) -> Value:
    if isinstance(encoder, Head):
        own = model.weights[encoder.name]
        return (read[encoder.name].features @ own["weight"].T + own["bias"]).op("Clip", -1e3, 1e3)
    from fedsift.export import networks
    from fedsift.models.network import Network

    assert isinstance(encoder, Network)
    zero, batches, present = next(iter(read.values())).present * 0.0, [], []
    for name, (design, shape) in zip(encoder.modalities, encoder.blueprints, strict=True):
        if given := read.get(name):
            side = model.plan.image_size
            batches.append(given.features if design in ON_EMBEDDINGS else given.raw(side))
        else:  # a joint encoder also reads what this site lacks
            batches.append(zero.op("Reshape", [-1, *[1] * len(shape)]).op("Expand", [1, *shape]))
        present.append(given.present if given else zero)
    return networks.encoder(encoder, model, batches, zero.graph.joined(present)).op(
        "Clip", -1e3, 1e3
    )


def _about(model: Model) -> dict[str, str]:
    inputs = {
        name: shape.model_dump(include={"kind", "channels", "rate", "unit"}, exclude_defaults=True)
        for name, shape in model.shapes.items()
    }
    about = {
        "classes": model.schema_.classes,
        "multi_label": model.schema_.multi_label,
        "inputs": inputs,
    }
    return {key: json.dumps(value, ensure_ascii=False) for key, value in about.items()}


def _verify(model: Model, content: bytes) -> None:
    """On made-up samples. A user's own module may branch in ways that tracing cannot follow."""
    import onnxruntime

    given = {name: _made_up(model, name) for name in model.modalities}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    exact = model.but(reading=model.reading.but(precision="float32"))
    samples = read_memory(given, exact.reading, exact.shapes)
    expected = answer(exact, samples, Decider(exact)).probabilities
    if not np.median(np.abs(session.run(OUTPUTS[:1], given)[0] - expected).max(1)) <= _TOLERANCE:
        raise UserError(
            f"The encoder '{model.plan.encoder}' or the embedder answers differently in ONNX, so"
            " the model cannot be exported."
        )


def _made_up(model: Model, name: str) -> Array:
    shape, rng = model.shapes[name], np.random.default_rng(0)
    if shape.kind == "image":
        return rng.integers(30, 226, (3, 6, 6, 3)).repeat(8, 1).repeat(8, 2).astype("f4")
    size = 3, *[shape.length] * (shape.kind == "signal"), len(shape.channels)
    values, scale = rng.normal(size=size), model.schema_.moments.get(name)
    return (values * frame.deviation(scale) + scale.mean if scale else values).astype("f4")
