"""The header: the one function, and the names and sizes of what goes in and comes out."""

from collections.abc import Iterator

from fedsift.export.interface import outputs_of
from fedsift.export.to_c.source import initialiser, quoted
from fedsift.models.model import Model
from fedsift.models.stack import Hazard

SIGNATURE = "int fedsift_predict(const float *const inputs[], float *probabilities)"
_ABOUT = """\
/* A model from fedsift, in C99. It uses no heap, and links with -lm. Do not use -ffast-math.
 *
 * `inputs` has a pointer for each input, or a null pointer for one that is missing. A signal is its
 * steps in order, each with its channels. A table is its columns. NAN is a gap.
 *
 * It writes FEDSIFT_OUTPUTS numbers, which are named below. It returns 1 if the sample is unlike
 * what the model learned from, and otherwise 0. Its buffers are static: one call at a time.
 */"""


def header_text(model: Model) -> str:
    definitions = [f"#define FEDSIFT_{name} {value}" for name, value in _definitions(model)]
    lines = [
        *(_ABOUT, "#ifndef FEDSIFT_MODEL_H", "#define FEDSIFT_MODEL_H", ""),
        *definitions,
        *("", "#ifdef __cplusplus", 'extern "C"', "#endif", f"{SIGNATURE};", "", "#endif", ""),
    ]
    return "\n".join(lines)


def _definitions(model: Model) -> Iterator[tuple[str, object]]:
    outputs, shapes = model.classes or outputs_of(model), model.shapes.values()
    yield "DIGEST", quoted(model.digest)
    yield "OUTPUTS", len(outputs)
    yield "OUTPUT_NAMES", _names(outputs)
    if model.classes:
        yield "CLASSES", "FEDSIFT_OUTPUTS"
        yield "CLASS_NAMES", "FEDSIFT_OUTPUT_NAMES"
        yield "MULTI_LABEL", int(model.schema_.multi_label)
    if isinstance(model.fusion, Hazard):
        yield "TIME_COUNT", len(model.fusion.times)
        yield "TIMES", initialiser(model.fusion.times)
        yield "HAZARDS", initialiser(model.fusion.hazards)

    steps = [shape.length if shape.kind == "signal" else 1 for shape in shapes]
    sizes = [count * len(shape.channels) for count, shape in zip(steps, shapes, strict=True)]
    yield "INPUTS", len(sizes)
    yield "INPUT_NAMES", _names(model.modalities)
    yield "INPUT_SIZES", initialiser([*map(str, sizes)])
    for index, shape in enumerate(shapes):
        yield f"INPUT_{index}_STEPS", steps[index]
        yield f"INPUT_{index}_CHANNELS", len(shape.channels)
        if shape.named:
            yield f"INPUT_{index}_CHANNEL_NAMES", _names(shape.channels)
        if shape.rate:
            yield f"INPUT_{index}_HERTZ", shape.rate
        if shape.unit:
            yield f"INPUT_{index}_UNIT", quoted(shape.unit)


def _names(names: list[str]) -> str:
    return initialiser([*map(quoted, names)])
