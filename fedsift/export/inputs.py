"""`fedsift.models.inputs` as a graph: from one modality's raw input to what the model reads."""

from functools import cached_property

import numpy as np

from fedsift.common.optional import require
from fedsift.common.records import Array
from fedsift.data.formats.names import missing_numbers
from fedsift.export.graph import FLOAT, INT, Graph, Value
from fedsift.models import bank, probe
from fedsift.models.model import Model
from fedsift.schema import frame
from fedsift.values import Moments


class Input:
    """Every value has a row for each sample. Signals and images have their channels second."""

    def __init__(self, graph: Graph, model: Model, name: str) -> None:
        self._graph, self._model, self._name = graph, model, name
        self.shape = shape = model.shapes[name]
        self._moments, channels = model.schema_.moments.get(name), len(shape.channels)
        sizes: dict[str, list[int | str]] = {
            "table": [channels],
            "signal": [f"{name}_time" if shape.ragged else shape.length, channels],
            "image": [f"{name}_height", f"{name}_width", 3],
        }
        values = graph.input(name, ["n", *sizes[shape.kind]])
        for code in missing_numbers(name, model.reading) if channels else ():
            values = values.op("Equal", code).op("Where", np.nan, values)
        self._axes = len(sizes[shape.kind]) - 1
        self._values = values.op("Transpose", perm=[0, self._axes + 1, *range(1, self._axes + 1)])
        self._known = self._values.op("IsNaN").op("Not")
        self.present = self._known.to(FLOAT).op("Flatten").reduced("Max")
        """(n, 1): zero where the sample is all NaN."""

    @cached_property
    def deviations(self) -> Value:
        """From the frame's mean, with NaN for what is missing."""
        filled = self._filled() if self.shape.kind == "signal" else self._values
        return _deviations(filled, self._moments, self._axes)

    @cached_property
    def standardised(self) -> Value:
        return _bounded(self.deviations, self._moments, self._axes)

    @cached_property
    def embeddings(self) -> Value:
        shape, made = self.shape, self._embedded()
        if shape.frame_width:
            made = _standardised(made, self._model.schema_.wide.get(self._name))
            if shape.kind == "table":
                made = self._curved(made, frame.TABLE_WIDTH if shape.probed else shape.frame_width)
            if shape.probed and shape.channels:
                centre, directions = probe.directions_of(shape)
                made = (made - centre) @ directions
            elif shape.kind != "table":
                made = _narrowed(made, shape.width, shape.frame_width)
        return made * self.present

    @cached_property
    def features(self) -> Value:
        return _standardised(self.embeddings, self._model.scales.get(self._name)) * self.present

    def raw(self, side: int) -> Value:
        if self.shape.kind == "image":
            return (self._pixels(side) / 64.0 - 2.0) * self.present.op("Unsqueeze", [2, 3])
        if self.shape.kind == "table":
            return self.features
        if not self.shape.ragged:
            return self.standardised
        ends = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        return _resized(self.standardised, [self.shape.length], **ends)

    def _embedded(self) -> Value:
        if self.shape.kind == "table":
            return self.standardised
        if self.shape.kind == "signal":
            return self._pooled(self.standardised)
        require("torch", "Exporting a model of images")
        from fedsift.export.networks import image_embedder

        return image_embedder(self._model, self.shape, self._pixels)

    def _pixels(self, side: int) -> Value:
        """Pillow's bicubic resizing."""
        whole = self._known.op("Where", self._values, 0.0)
        cubic = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
        return _resized(whole, [side, side], **cubic).op("Round").op("Clip", 0.0, 255.0)

    @cached_property
    def _length(self) -> Value:
        if not self.shape.ragged:
            return self._graph.constant(self.shape.length)
        return self._values.op("Shape").op("Gather", 2)

    def _filled(self) -> Value:
        """Each gap lies between the k-th and the next known step, and `times` lists those steps."""
        known, steps = self._known.to(INT), self._graph.op("Range", 0, self._length, 1)
        seen = known.op("CumSum", 2)
        times = (known * 0).op("Pad", [0, 0, 0, 0, 0, 1])
        times = times.op("ScatterElements", seen * known, known * steps, axis=2)
        ranks = seen.op("Max", 1), (seen + 1 - known).op("Min", seen.reduced("Max", 2))
        before, after = (times.op("GatherElements", each, axis=2) for each in ranks)
        first, second = (self._values.op("GatherElements", t, axis=2) for t in (before, after))
        share = (before * -1 + steps).to(FLOAT) / (after - before).op("Max", 1).to(FLOAT)
        return first + (second - first) * share

    def _pooled(self, signals: Value) -> Value:
        frozen, pooled = bank.Bank(len(self.shape.channels)), []
        for dilation, kernels, biases in zip(
            bank.DILATIONS, frozen.kernels, frozen.biases, strict=True
        ):
            least, padded = dilation * (bank.TAPS - 1) + 1 + bank.TAPS, signals
            if self.shape.ragged or self.shape.length < least:
                period = self._length * 2
                steps = self._graph.op("Range", 0, self._length.op("Max", least), 1).op(
                    "Mod", period
                )
                padded = signals.op("Gather", steps.op("Min", period - steps - 1), axis=2)
            filters = kernels.reshape(bank.KERNELS, -1, bank.TAPS)
            responses = padded.op("Conv", filters, biases, dilations=[dilation])
            gaps = responses - responses.reduced("Mean", 2)
            spread = (gaps * gaps).reduced("Mean", 2, keep=False).op("Sqrt")
            pooled.append(responses.op("Relu").reduced("Mean", 2, keep=False))
            pooled.append((spread + bank.FLOOR).op("Log"))
        return self._graph.joined(pooled)

    def _curved(self, columns: Value, width: int) -> Value:
        given, columns = len(self.shape.channels), columns.op("Asinh")
        weights, biases = frame.steps(given, width - min(given, width // 2))
        steps = (columns @ weights + biases).op("Tanh")
        return self._graph.joined([_narrowed(columns, given, width // 2), steps])


def _narrowed(values: Value, given: int, width: int) -> Value:
    return values if given <= width else values @ frame.projection(given, width)


def _resized(values: Value, sizes: list[int], **how: object) -> Value:
    whole = values.graph.op("Concat", values.op("Shape", end=2), sizes, axis=0)
    return values.op("Resize", None, None, whole, **how)


def _standardised(values: Value, moments: Moments | None) -> Value:
    return _bounded(_deviations(values, moments, 0), moments, 0)


def _deviations(values: Value, moments: Moments | None, axes: int) -> Value:
    """`axes` follow the channels'."""
    if moments is None:
        return values
    return (values - _along(moments.mean, axes)) / _along(frame.deviation(moments), axes)


def _bounded(deviations: Value, moments: Moments | None, axes: int) -> Value:
    limits = np.array([(moments and moments.limit) or np.inf])
    if moments and moments.counts is not None:
        limits = np.where(moments.counts > 0, limits, -1)
    sound = deviations.op("Abs").op("LessOrEqual", _along(limits, axes))
    return sound.op("Where", deviations, 0.0)


def _along(vector: Array, axes: int) -> Array:
    return vector.reshape(-1, *[1] * axes)
