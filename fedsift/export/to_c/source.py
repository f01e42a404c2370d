"""A C file as it is put together: constants, buffers, statements, and the functions they call."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Any

import numpy as np

from fedsift.common.records import Array
from fedsift.export.to_c.packing import Packed

_TYPES = {"f4": "float", "u1": "uint8_t", "u2": "uint16_t", "u4": "uint32_t", "i2": "int16_t"}
_DEFINED = re.compile(r"^static \w+ (\w+)\(|^\} (\w+);", re.MULTILINE)
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)

# For the estimate of memory. They are measured with GCC 12 and newlib, on a Cortex-M4 at -Os.
_CODE_PER_CHARACTER = 0.35
_CODE_PER_STATEMENT = 26
_LIBRARY = {"logf": 900, "expf": 900, "sqrtf": 200, "cosf": 3900, "asinhf": 1700, "tanhf": 1200}
_STACK = 400


class Source:
    """Equal constants are stored once."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[str, bytes], str] = {}
        self._structs: dict[tuple[str, ...], str] = {}
        """Each one's name, by its type and its content."""
        self._buffers: dict[str, int] = {}
        self._statements: list[str] = []
        self._depth = 1

    # ---- Data ----

    def array(self, values: Any, dtype: str = "f4") -> str:
        """The name of a constant array; or if it is empty, a null pointer."""
        numbers = np.asarray(values, dtype).ravel()
        if not numbers.size:
            return "0"
        return self._arrays.setdefault((dtype, numbers.tobytes()), f"data_{len(self._arrays)}")

    def struct(self, kind: str, *fields: object) -> str:
        """A pointer to a constant of one of the runtime's types."""
        content = kind, *map(literal, fields)
        return f"&{self._structs.setdefault(content, f'{kind.lower()}_{len(self._structs)}')}"

    def matrix(self, packed: Packed) -> str:
        codes, rows = self.array(packed.code_bytes(), "u1"), self.array(packed.row_scales, "u1")
        columns = self.array(packed.column_scales)
        return self.struct("Matrix", codes, rows, columns, *packed.codes.shape, packed.bits)

    def buffer(self, name: str, size: int) -> str:
        """A static array of floats. It is as large as the most that is asked of its name."""
        self._buffers[name] = max(self._buffers.get(name, 1), size)
        return name

    # ---- Code ----

    def say(self, statement: str) -> None:
        self._statements.append("    " * self._depth + statement)

    def call(self, function: str, *arguments: object) -> None:
        self.say(f"{call(function, *arguments)};")

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        self.say(f"if ({condition}) {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.say("}")

    def text(self, signature: str) -> str:
        constants = [_array_text(name, *content) for content, name in self._arrays.items()]
        for (kind, *fields), name in self._structs.items():
            constants.append(f"static const {kind} {name} = {{{', '.join(fields)}}};")
        buffers = [f"static float {name}[{size}];" for name, size in self._buffers.items()]
        function = "\n".join([signature, "{", *self._statements, "}"])
        return "\n\n".join([*self._runtime(), *constants, "\n".join(buffers), function]) + "\n"

    def _runtime(self) -> list[str]:
        """The parts of `runtime.c` that are used. Each stands after those that it needs."""
        whole = resources.files(__package__).joinpath("runtime.c").read_text(encoding="utf-8")
        parts = re.split(r"\n\n(?=\S)", whole.strip())
        kinds = (kind for kind, *_ in self._structs)
        words, used = set(re.findall(r"\w+", " ".join([*self._statements, *kinds]))), []
        for part in reversed(parts):
            (names,) = _DEFINED.findall(part)
            if "".join(names) in words:
                used.append(part)
                words.update(re.findall(r"\w+", _COMMENT.sub("", part)))
        return used[::-1]

    # ---- What it needs on a 32-bit microcontroller, in bytes ----

    @property
    def flash(self) -> int:
        runtime = " ".join(_COMMENT.sub("", " ".join(self._runtime())).split())
        code = _CODE_PER_CHARACTER * len(runtime) + _CODE_PER_STATEMENT * len(self._statements)
        words = set(re.findall(r"\w+", " ".join([runtime, *self._statements])))
        library = sum(size for name, size in _LIBRARY.items() if name in words)
        arrays = sum(len(content) + 2 for _, content in self._arrays)
        return arrays + sum(4 * len(fields) for fields in self._structs) + round(code) + library

    @property
    def ram(self) -> int:
        return 4 * sum(self._buffers.values()) + _STACK


def _array_text(name: str, dtype: str, content: bytes) -> str:
    items = [*map(literal if dtype == "f4" else str, np.frombuffer(content, dtype).tolist())]
    step = 6 if dtype == "f4" else 18
    lines = (", ".join(items[start : start + step]) for start in range(0, len(items), step))
    return f"static const {_TYPES[dtype]} {name}[] = {{\n    " + ",\n    ".join(lines) + "\n};"


def call(function: str, *arguments: object) -> str:
    return f"{function}({', '.join(map(literal, arguments))})"


def literal(value: object) -> str:
    """A number as C writes it. Text is taken to be C already."""
    if not isinstance(value, float | np.floating):
        return str(int(value) if isinstance(value, bool | np.bool_) else value)
    number = float(value)
    if math.isnan(number):
        return "NAN"
    if abs(number) > float(np.finfo("f4").max):
        return "INFINITY" if number > 0 else "-INFINITY"
    return f"{np.float32(number)!s}f"


def quoted(text: str) -> str:
    """A string literal in UTF-8. Whatever could end it, a line or a comment is written in octal."""
    plain = re.compile(rb"[\w .,:;=+\-()\[\]<>|]")
    parts = (
        chr(byte) if plain.fullmatch(bytes([byte])) else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(parts)}"'


def initialiser(items: list[str] | Array) -> str:
    """The body of a macro that fills an array."""
    return "{ \\\n" + "".join(f"    {literal(item)}, \\\n" for item in items) + "}"
