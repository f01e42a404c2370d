"""Running a `model.c` with its `model.h`. Inputs are arrays of samples, in the model's order."""

import ctypes
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.export.to_c.source import literal

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"]
_CORTEX_M4 = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Os"]
_INSTRUCTIONS_PER_TICK = 40
"""Under `-icount shift=0` an instruction takes a nanosecond, and the board's clock has 25 MHz."""


class OnBoard(NamedTuple):
    classes: Array
    instructions: float
    flash: int
    ram: int


def on_host(source: Path, inputs: Sequence[Array | None], outputs: int) -> tuple[Array, Array]:
    """Each sample's outputs and flag."""
    library = source.with_name(f"{source.stem}-{hash(source.read_bytes())}.so").absolute()
    if not library.exists():
        command = ["cc", *STRICT, "-O1", "-shared", "-fPIC", source, "-o", library, "-lm"]
        subprocess.run(list(map(str, command)), check=True)
    predict = ctypes.CDLL(str(library)).fedsift_predict
    arrays = [None if values is None else np.ascontiguousarray(values, "f4") for values in inputs]
    count = max(len(values) for values in arrays if values is not None)
    answers, flags = np.zeros((count, outputs), "f4"), np.zeros(count, bool)
    for row in range(count):
        addresses = (None if values is None else values[row].ctypes.data for values in arrays)
        pointers = (ctypes.c_void_p * len(arrays))(*addresses)
        flags[row] = predict(pointers, ctypes.c_void_p(answers[row].ctypes.data))
    return answers, flags


def on_board(source: Path, inputs: Sequence[Array], *options: str) -> OnBoard:
    """The sizes are of a whole firmware, with libm and its stack, but without the samples."""
    folder, here = source.parent, Path(__file__).parent
    rows = np.concatenate([values.reshape(len(values), -1) for values in inputs], axis=1)
    numbers = ",\n".join(f"{{{', '.join(map(literal, row))}}}" for row in rows.astype("f4"))
    declared = f'__attribute__((section(".samples"))) static const float samples[][{rows.shape[1]}]'
    (folder / "samples.h").write_text(f"#include <math.h>\n{declared} = {{{numbers}}};\n")

    firmware = folder / "firmware.elf"
    _output(
        *("arm-none-eabi-gcc", *_CORTEX_M4, *options, "-nostartfiles", "--specs=nano.specs"),
        *("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", "-T", here / "board.ld"),
        *("-I", folder, here / "main.c", source, "-o", firmware, "-lm"),
    )
    sections = [line.split() for line in _output("arm-none-eabi-size", "-A", firmware).splitlines()]
    sizes = {words[0]: int(words[1]) for words in sections if words and words[0].startswith(".")}
    printed = _output(
        *("qemu-system-arm", "-M", "mps2-an386", "-nographic", "-nic", "none", "-semihosting"),
        *("-icount", "shift=0", "-kernel", firmware),
    )
    lines = [line.split() for line in printed.splitlines() if line[:1].isdigit()]
    classes, ticks, stack = np.array(lines, int).T
    instructions = _INSTRUCTIONS_PER_TICK * float(np.median(ticks))
    return OnBoard(classes, instructions, sizes[".text"], sizes.get(".bss", 0) + int(stack.max()))


def _output(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout + done.stderr
