"""A C file as it is put together: constants, buffers, statements, and the functions they call."""

import math
import re
import textwrap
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
        self._constants: dict[str, str] = {}
        """Each one's name, by its definition with a gap for that."""
        self._constant_bytes = 0
        self._buffers: dict[str, int] = {}
        self._statements: list[str] = []
        self._depth = 1

    # ---- Data ----

    def array(self, values: Any, dtype: str = "f4") -> str:
        """The name of a constant array; or if it is empty, a null pointer."""
        numbers = np.asarray(values, dtype).ravel()
        if not numbers.size:
            return "0"
        items = map(literal if dtype == "f4" else str, numbers.tolist())
        lines = textwrap.fill(
            ", ".join(items), 100, initial_indent="    ", subsequent_indent="    "
        )
        return self._constant(f"{_TYPES[dtype]} @[] = {{\n{lines}\n}}", numbers.nbytes + 2)

    def struct(self, kind: str, *fields: object) -> str:
        """A pointer to a constant of one of the runtime's types."""
        definition = f"{kind} @ = {{{', '.join(map(literal, fields))}}}"
        return f"&{self._constant(definition, 4 * len(fields))}"

    def matrix(self, packed: Packed) -> str:
        codes, rows = self.array(packed.code_bytes(), "u1"), self.array(packed.row_scales, "u1")
        columns = self.array(packed.column_scales)
        return self.struct("Matrix", codes, rows, columns, *packed.codes.shape, packed.bits)

    def buffer(self, name: str, size: int) -> str:
        """A static array of floats. It is as large as the most that is asked of its name."""
        self._buffers[name] = max(self._buffers.get(name, 1), size)
        return name

    def _constant(self, definition: str, size: int) -> str:
        if definition not in self._constants:
            self._constants[definition] = f"data_{len(self._constants)}"
            self._constant_bytes += size
        return self._constants[definition]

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
        constants = [
            f"static const {definition.replace('@', name)};"
            for definition, name in self._constants.items()
        ]
        buffers = [f"static float {name}[{size}];" for name, size in self._buffers.items()]
        function = "\n".join([signature, "{", *self._statements, "}"])
        return "\n\n".join([*self._runtime(), *constants, "\n".join(buffers), function]) + "\n"

    def _runtime(self) -> list[str]:
        """The parts of `runtime.c` that are used. Each stands after those that it needs."""
        whole = resources.files(__package__).joinpath("runtime.c").read_text(encoding="utf-8")
        parts = re.split(r"\n\n(?=\S)", whole.strip())
        kinds = (definition.partition(" ")[0] for definition in self._constants)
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
        return self._constant_bytes + round(code) + library

    @property
    def ram(self) -> int:
        return 4 * sum(self._buffers.values()) + _STACK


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
