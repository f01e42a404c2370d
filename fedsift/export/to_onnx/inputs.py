"""`fedsift.models.inputs` as a graph: from one modality's raw input to what the model reads."""

from functools import cached_property

import numpy as np

from fedsift.common.optional import require
from fedsift.data.formats.names import missing_by_channel
from fedsift.export.to_onnx import layers
from fedsift.export.to_onnx.graph import FLOAT, INT, Graph, Value
from fedsift.models.bank import ConvolutionBank
from fedsift.models.model import Model
from fedsift.models.wide_bank import WideBank


class Input:
    """Every value has a row for each sample. Signals and images have their channels second."""

    def __init__(self, graph: Graph, model: Model, name: str) -> None:
        self._graph, self._model, self._name = graph, model, name
        self.shape = shape = model.shapes[name]
        self._moments = model.schema_.moments.get(name)

        sizes: dict[str, list[int | str]] = {
            "table": [len(shape.channels)],
            "signal": [f"{name}_time" if shape.ragged else shape.length, len(shape.channels)],
            "image": [f"{name}_height", f"{name}_width", 3],
        }
        values = graph.input(name, ["n", *sizes[shape.kind]])
        for codes in missing_by_channel(name, shape.channels, model.reading):
            values = values.op("Equal", codes).op("Where", np.nan, values)
        self._axes = len(sizes[shape.kind]) - 1
        self._values = values.op("Transpose", perm=[0, self._axes + 1, *range(1, self._axes + 1)])
        self._known = self._values.op("IsNaN").op("Not")
        self.present = self._known.to(FLOAT).op("Flatten").reduced("Max")
        """(n, 1): zero where the sample is all NaN."""

    @cached_property
    def deviations(self) -> Value:
        """The values in deviations from the frame's mean, with NaN for what is missing."""
        filled = self._filled() if self.shape.kind == "signal" else self._values
        return layers.deviations(filled, self._moments, self._axes)

    @cached_property
    def columns(self) -> Value:
        """A table's columns, or a signal's channels, standardised."""
        return layers.bounded(self.deviations, self._moments, self._axes)

    @cached_property
    def cells(self) -> Value:
        return layers.bounded(self.deviations, self._moments, self._axes, gap=np.nan)

    @cached_property
    def wide(self) -> Value:
        bank = self._model.embeddings[self._name].wide_bank
        return self._widely_convolved(bank) * self.present if bank else self.columns

    @cached_property
    def embeddings(self) -> Value:
        embedding = self._model.embeddings[self._name]
        if embedding.bank:
            embedded = self._convolved(embedding.bank)
        elif self.shape.kind == "table":
            embedded = self.columns
        else:
            require("torch", "Exporting a model of images")
            from fedsift.export.to_onnx.networks import image_embedder

            embedded = image_embedder(self._model, self.shape, self._pixels)
        return layers.apply(embedding.layers, embedded) * self.present

    @cached_property
    def features(self) -> Value:
        scale = self._model.scales.get(self._name)
        return layers.standardised(self.embeddings, scale) * self.present

    def raw(self, side: int) -> Value:
        if self.shape.kind == "image":
            return (self._pixels(side) / 64.0 - 2.0) * self.present.op("Unsqueeze", [2, 3])
        if self.shape.kind == "table":
            return self.features
        if not self.shape.ragged:
            return self.columns
        linear = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        return _resized(self.columns, [self.shape.length], **linear)

    def _pixels(self, side: int) -> Value:
        """The images at this side, by Pillow's bicubic resizing."""
        pixels = self._known.op("Where", self._values, 0.0)
        cubic = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
        return _resized(pixels, [side, side], **cubic).op("Round").op("Clip", 0.0, 255.0)

    @cached_property
    def _length(self) -> Value:
        if not self.shape.ragged:
            return self._graph.constant(self.shape.length)
        return self._values.op("Shape").op("Gather", 2)

    def _filled(self) -> Value:
        """The signals with their gaps interpolated.

        Each gap lies between the k-th and the next known step, and `times` lists those steps.
        """
        known = self._known.to(INT)
        steps = self._graph.op("Range", 0, self._length, 1)
        seen = known.op("CumSum", 2)
        times = (known * 0).op("Pad", [0, 0, 0, 0, 0, 1])
        times = times.op("ScatterElements", seen * known, known * steps, axis=2)
        before = times.op("GatherElements", seen.op("Max", 1), axis=2)
        following = (seen + 1 - known).op("Min", seen.reduced("Max", 2))
        after = times.op("GatherElements", following, axis=2)

        first = self._values.op("GatherElements", before, axis=2)
        second = self._values.op("GatherElements", after, axis=2)
        share = (before * -1 + steps).to(FLOAT) / (after - before).op("Max", 1).to(FLOAT)
        return first + (second - first) * share

    def _convolved(self, bank: ConvolutionBank) -> Value:
        pooled = []
        for dilation, kernels, biases in zip(
            bank.dilations, bank.kernels, bank.biases, strict=True
        ):
            signals, shortest = self.columns, bank.shortest(dilation)
            if self.shape.ragged or self.shape.length < shortest:
                signals = self._mirrored(signals, 0, self._length.op("Max", shortest))
            responses = signals.op("Conv", kernels, biases, dilations=[dilation])
            gaps = responses - responses.reduced("Mean", 2)
            spread = (gaps * gaps).reduced("Mean", 2, keep=False).op("Sqrt")
            pooled.append(responses.op("Relu").reduced("Mean", 2, keep=False))
            pooled.append((spread + bank.floor).op("Log"))
        return self._graph.joined(pooled)

    def _widely_convolved(self, bank: WideBank) -> Value:
        graph, length = self._graph, self._length
        differences = self.columns - self._mirrored(self.columns, -1, length - 1)
        sources = graph.joined([self.columns, differences])

        def averaged(values: Value) -> Value:
            return values.reduced("Mean", 2)

        pooled = []
        for index, (dilation, stride) in enumerate(zip(bank.dilations, bank.strides, strict=True)):
            signals = self._mirrored(sources, -bank.reach(dilation), length + bank.reach(dilation))
            responses = signals.op(
                "Conv", bank.kernels[index], dilations=[dilation], strides=[stride]
            )
            mean = averaged(responses)
            gaps = responses - mean
            deviation = averaged(gaps * gaps).op("Sqrt") + bank.floor
            z = gaps / deviation
            biased = responses + bank.biases[index, :, None]
            pooled += [averaged(biased.op("Relu")), deviation.op("Log"), z.reduced("Max", 2)]

            of_response, of_z = bank.thresholds[index, ..., None]
            over = [(responses - level) / deviation for level in (bank.floor / 10, of_response)]
            for above in (*over, z - of_z):
                pooled.append(averaged(above.op("Clip", 0.0, bank.ramp)) / bank.ramp)
            steps = graph.op("Range", 0, length, stride).to(FLOAT)
            phases = (steps + 0.5) * np.pi / length.to(FLOAT)
            pooled += [averaged(z.op("Relu") * (phases * k).op("Cos")) for k in (1.0, 2.0)]
        return graph.joined(pooled).op("Flatten")

    def _mirrored(self, signals: Value, start: int, end: Value) -> Value:
        """These steps of the signals, which go on in mirror images at both ends."""
        period = self._length * 2
        steps = self._graph.op("Range", start, end, 1).op("Mod", period)
        return signals.op("Gather", steps.op("Min", period - steps - 1), axis=2)


def _resized(values: Value, sizes: list[int], **how: object) -> Value:
    shape = values.graph.op("Concat", values.op("Shape", end=2), sizes, axis=0)
    return values.op("Resize", None, None, shape, **how)
