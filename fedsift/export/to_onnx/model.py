"""A whole model as a graph."""

import numpy as np
from onnx import TensorProto

from fedsift.export.interface import outputs_of
from fedsift.export.to_onnx import fusion, layers
from fedsift.export.to_onnx.graph import FLOAT, Graph, Value
from fedsift.export.to_onnx.inputs import Input
from fedsift.models.designs import ON_EMBEDDINGS
from fedsift.models.experts import LARGEST_LOGIT, Branch, Chain, TrainedNetwork
from fedsift.models.model import Model
from fedsift.models.stack import Alarm, Hazard, Interval
from fedsift.models.unfamiliar.detector import Detector

FLAGS = UNFAMILIAR, UNFAMILIAR_IN = "unfamiliar", "unfamiliar_in"


def graph_of(model: Model) -> Graph:
    graph = Graph()
    inputs = {name: Input(graph, model, name) for name in model.modalities}
    scores = [_scores(model.detectors[name], inputs[name]) for name in inputs if model.detectors]
    evidence = [
        _branch(graph, branch, inputs, len(model.classes) or 1) for branch in model.branches
    ]

    if isinstance(model.fusion, Alarm):
        answers = [graph.op("Max", *scores)]
    elif isinstance(model.fusion, Interval | Hazard):
        answers = fusion.estimates(model.fusion, evidence)
    else:
        answers = [fusion.probabilities(model.fusion, evidence)]
    for name, values in zip(outputs_of(model), answers, strict=True):
        if model.classes:
            graph.output(name, values, FLOAT, ["n", len(model.classes)])
        else:
            graph.output(name, values.op("Squeeze", [1]), FLOAT, ["n"])

    if scores:
        has_nothing = graph.op("Max", *(given.present for given in inputs.values())) * -2.0 + 2.0
        worst = graph.joined([*scores, has_nothing]).reduced("Max", keep=False)
        graph.output(UNFAMILIAR, worst > 1.0, TensorProto.BOOL, ["n"])
        graph.output(
            UNFAMILIAR_IN, graph.joined(scores) > 1.0, TensorProto.BOOL, ["n", len(inputs)]
        )
    return graph


def _branch(
    graph: Graph, branch: Branch, inputs: dict[str, Input], classes: int
) -> fusion.Evidence:
    present = graph.op(
        "Max", *(inputs[name].present for name in inputs if name in branch.modalities)
    )
    zeros = present * np.zeros(classes)
    match branch.encoder:
        case Chain():
            encoded = _chain(branch.encoder, inputs)
        case TrainedNetwork():
            encoded = _network(branch.encoder, inputs)
        case None:
            encoded = zeros
    logits = [encoded.op("Clip", -LARGEST_LOGIT, LARGEST_LOGIT)]
    for chains in branch.experts:
        logits.append(fusion.total([zeros, *(_chain(chain, inputs) for chain in chains)]))
    return fusion.Evidence(logits, present)


def _chain(chain: Chain, inputs: dict[str, Input]) -> Value:
    values = getattr(inputs[chain.modality], chain.source)
    return layers.apply(chain.layers, values) * chain.weight


def _network(network: TrainedNetwork, inputs: dict[str, Input]) -> Value:
    from fedsift.export.to_onnx import networks

    zero = next(iter(inputs.values())).present * 0.0
    batches, present = [], []
    for name, (architecture, shape) in network.design.blueprints.items():
        if name not in inputs:  # a joint encoder also reads what this site lacks
            batches.append(zero.op("Reshape", [-1, *[1] * len(shape)]).op("Expand", [1, *shape]))
        elif architecture in ON_EMBEDDINGS:
            batches.append(inputs[name].features)
        else:
            batches.append(inputs[name].raw(network.design.image_size))
        present.append(inputs[name].present if name in inputs else zero)
    return networks.encoder(network, batches, zero.graph.joined(present))


def _scores(detector: Detector, given: Input) -> Value:
    """(n, 1): above one for a sample that is unfamiliar."""
    scores = given.present * 0.0
    if detector.reach is not None:
        squares = given.deviations * given.deviations
        if given.shape.kind == "signal":
            squares = squares.reduced("Mean", 2, keep=False)
        excess = squares / detector.reach**2
        scores = (excess > 1.0).op("Where", excess, 0.0).reduced("Max")

    gaussian, limits = detector.gaussian, detector.limits
    if gaussian and limits is not None:
        known = np.flatnonzero(gaussian.known)
        # Taken apart from the faults, the classes share their constants with the expert.
        to_classes = layers.distances(gaussian, given.embeddings, slice(len(limits))).columns(known)
        scores = scores.op("Max", (to_classes / limits[known]).reduced("Min"))
        if detector.faults:
            to_faults = layers.distances(gaussian, given.embeddings, slice(len(limits), None))
            scores = scores.op("Max", to_classes.reduced("Min") / to_faults.reduced("Min"))
    return (given.present > 0.0).op("Where", scores, 0.0)
