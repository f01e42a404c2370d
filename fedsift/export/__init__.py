"""A model as a file that runs without Python, from raw input to answers: in ONNX, or in C."""

from pathlib import Path

import numpy as np

from fedsift.common import chunks
from fedsift.common.optional import require
from fedsift.data.reading.memory import read_memory
from fedsift.data.reading.sites import read_site
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.export import to_c
from fedsift.export.interface import made_up
from fedsift.inference.predictor import conformed, reading_of
from fedsift.models.model import Model
from fedsift.storage.models import open_model

_MADE_UP_SAMPLES = 200
_CELLS_PER_SAMPLE = 1000


def export(
    folder: Path, path: Path, flash: int | None = None, data: Path | None = None
) -> list[str]:
    """Write the model in `folder` to `path`. Returns what its user should know, line by line.

    A C file is cut to `flash` bytes, and `data` shows what that costs.
    """
    model = open_model(folder)
    if path.suffix.lower() not in (".onnx", ".c") or path.is_dir():
        raise UserError(f"{path} is no name for an exported model. End it in .onnx or .c.")
    if path.suffix.lower() == ".c":
        to_c.check(model, path)
        return list(to_c.write(model, path, flash, _examples(model, data), data is not None))
    if flash is not None or data:
        raise UserError("--size and --data are for a C file. An ONNX file holds the whole model.")
    require("onnx", "Exporting to ONNX")
    require("onnxruntime", "Exporting to ONNX")
    from fedsift.export import to_onnx

    return [to_onnx.write(model, path)]


def _examples(model: Model, data: Path | None) -> Samples:
    reading, expected = reading_of(model), model.expected()
    if data is None:
        return conformed(read_memory(made_up(model, _MADE_UP_SAMPLES), reading, expected), model)
    samples = conformed(read_site(data, reading, expected), model)
    return samples.take(chunks.some(np.arange(len(samples)), _CELLS_PER_SAMPLE), keep_empty=True)
