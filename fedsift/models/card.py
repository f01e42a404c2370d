"""The model card: what a model is for, in Markdown, beside its weights."""

from collections.abc import Iterable, Iterator, Sequence

from fedsift.models.model import Model
from fedsift.schema import tables
from fedsift.values import Reading, Shape

_MOST_NAMED = 30
_LIMITS = """\
**Limits.** It always names one of its classes, even for a sample of none. Do not act on an answer
that is flagged as unfamiliar. A sample that is not flagged can still be answered wrongly. Run
`fedsift evaluate` on your own labelled samples before relying on it. It is not a medical device.
The model is derived from training samples and can give some away. Protect it as you do them."""


def card_text(model: Model, remarks: Iterable[str]) -> str:
    """The card. `remarks` say where the model comes from and how it has scored."""
    title = "Classes"
    classes = [_code(name) for name in model.schema_.classes]
    if model.counts:
        title = "Classes, with the samples labelled here"
        classes = [f"{name} ({count})" for name, count in zip(classes, model.counts, strict=False)]
    inputs = [
        f"- {_code(name)}: {', '.join(_facts(shape, model.reading))}."
        for name, shape in model.shapes.items()
    ]
    paragraphs = [
        "# Model card",
        "A classifier made by fedsift. Use it with `fedsift predict`, on this folder.",
        f"**{title}:** {_some(classes)}.",
        "**Inputs.** Any may be missing, but not all.",
        "\n".join(inputs),
        *map(_escaped, remarks),
        _LIMITS,
    ]
    return "\n\n".join(paragraphs) + "\n"


def _facts(shape: Shape, reading: Reading) -> Iterator[str]:
    yield shape.kind
    if shape.kind == "signal":
        yield "of any length" if shape.ragged else f"{shape.length} steps"
        if shape.rate:
            yield f"{shape.rate:g} Hz"
        if shape.unit:
            yield shape.unit
    if not shape.channels:
        yield f"embedded by {_code(reading.embedders[shape.kind])}"
    elif shape.named:
        yield "with " + _some([_code(column) for column in tables.by_column(shape.channels)])
    else:
        yield f"{len(shape.channels)} {'channels' if shape.kind == 'signal' else 'columns'}"


def _some(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        text += f" and {len(names) - _MOST_NAMED} more"
    return text


def _code(name: str) -> str:
    """A name in backticks, out of which it cannot break."""
    return "`" + "".join(char if char.isprintable() and char != "`" else "'" for char in name) + "`"


def _escaped(text: str) -> str:
    shown = (char if char.isprintable() else " " for char in text)
    return "".join(f"\\{char}" if char in "\\`*_[]<>&#!|~" else char for char in shown)
