"""The model card: what a model is for, in Markdown, beside its weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from fedsift.schema import tables
from fedsift.values import Reading, Shape

_NAMED = 30
_LIMITS = """\
**Limits.** It always names one of its classes, even for a sample of none. Do not act on an answer
that is flagged as unfamiliar. A sample that is not flagged can still be answered wrongly. Run
`fedsift evaluate` on your own labelled samples before relying on it. It is not a medical device.

The model is derived from training samples and can give some away. Protect it as you do them."""


def card_text(
    classes: list[str],
    counts: list[int],
    shapes: Mapping[str, Shape],
    reading: Reading,
    remarks: Iterable[str],
) -> str:
    """`remarks` say where the model comes from and how it has scored."""
    own = [f" ({count})" for count in counts] or [""] * len(classes)
    labels = [_code(name) + count for name, count in zip(classes, own, strict=True)]
    lines = [
        "# Model card",
        "",
        "A classifier made by fedsift. Use it with `fedsift predict`, on this folder.",
        "",
        f"**Classes{', with the samples labelled here' * bool(counts)}:** {_some(labels)}.",
        "",
        "**Inputs.** Any may be missing, but not all.",
        "",
        *(f"- {_code(name)}: {', '.join(_about(each, reading))}." for name, each in shapes.items()),
        "",
        *(line for remark in remarks for line in (_plain(remark), "")),
        _LIMITS,
    ]
    return "\n".join(lines) + "\n"


def _about(shape: Shape, reading: Reading) -> Iterator[str]:
    yield shape.kind
    if shape.kind == "signal":
        yield "of any length" if shape.ragged else f"{shape.length} steps"
        yield from [f"{shape.rate:g} Hz"] * bool(shape.rate) + [shape.unit] * bool(shape.unit)
    if not shape.channels:
        yield f"embedded by {_code(reading.embedders[shape.kind])}"
    elif shape.named:
        yield "with " + _some([*map(_code, tables.by_column(shape.channels))])
    else:
        yield f"{len(shape.channels)} {'channels' if shape.kind == 'signal' else 'columns'}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)


def _code(name: str) -> str:
    return "`" + "".join(c if c.isprintable() and c != "`" else "'" for c in name) + "`"


def _plain(text: str) -> str:
    shown = (c if c.isprintable() else " " for c in text)
    return "".join(f"\\{c}" if c in "\\`*_[]<>&#!|~" else c for c in shown)
