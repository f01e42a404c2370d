"""The model card: what a model is for, in Markdown, beside its weights."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata

from fedsift.config.settings import Layout
from fedsift.models.model import Model
from fedsift.models.stack import Hazard
from fedsift.schema import events, tables
from fedsift.values import Reading, Shape

_MOST_NAMED = 30
_CLASS_LIMIT = "It always names one of its classes, even for a sample of none."
_LIMITS = """\
Do not act on an answer that is flagged as unfamiliar. A sample that is not flagged can still be
answered wrongly. Run `fedsift evaluate` on your own labelled samples before relying on it. It is
not a medical device. The model is derived from training samples and can give some away. Protect it
as you do them."""
_PURPOSES = {
    "": "A classifier",
    "regression": "A regression with 90 % prediction intervals,",
    "survival": "A Cox model of the time to an event,",
    "anomaly": "A detector of anomalies,",
}
_FOR_AUTHORS = """\
**For a report by TRIPOD+AI**, the authors must add what fedsift cannot know: the aim and the
intended use; the setting, dates and eligibility; how and when the outcome and the inputs were
assessed, and whether blindly; the reason for the sample size; ethics, funding, registration, and
patients' involvement."""


def card_text(model: Model, remarks: Iterable[str]) -> str:
    """The card. `remarks` say where the model comes from and how it has scored."""
    task = model.reading.task
    inputs = [
        f"- {_code(name)}: {', '.join(_facts(shape, model.reading))}."
        for name, shape in model.shapes.items()
    ]
    paragraphs = [
        "# Model card",
        f"{_PURPOSES[task]} made by fedsift. Use it with `fedsift predict`, on this folder.",
        _outcome(model),
        "**Inputs.** Any may be missing, but not all.",
        "\n".join(inputs),
        *map(_escaped, remarks),
        "**The study.**",
        "\n".join(f"- {line}." for line in _study(model)),
        "**The method.**",
        "\n".join(f"- {line}." for line in _method(model)),
        f"**Limits.** {'' if task else _CLASS_LIMIT}\n{_LIMITS}",
        _FOR_AUTHORS,
    ]
    return "\n\n".join(paragraphs) + "\n"


def _outcome(model: Model) -> str:
    reading = model.reading
    label = _code(next(iter(reading.label_column), "label"))
    if reading.task == "anomaly":
        return (
            "**Outcome:** a score. Above 1 it is an anomaly, as about"
            f" {100 * reading.alarm_rate:g} % of normal samples are meant to be."
        )
    if reading.task == "regression":
        return f"**Outcome:** the number in {label}."
    if isinstance(model.fusion, Hazard):
        time = _code(reading.duration_column[0])
        seen = f" The site's samples had {model.counts[1]} events." if model.counts else ""
        reach = f"It answers for times up to {model.fusion.horizon:g}."
        return f"**Outcome:** {label}, after the time in {time}.{seen} {reach}"
    classes = [_code(name) for name in model.schema_.classes]
    if not model.counts:
        return f"**Classes:** {_some(classes)}."
    classes = [f"{name} ({count})" for name, count in zip(classes, model.counts, strict=False)]
    return f"**Classes, with the samples labelled here:** {_some(classes)}."


def _study(model: Model) -> Iterator[str]:
    terms, reading = model.origin.terms, model.reading
    version = metadata.version("fedsift")
    yield f"Written by fedsift {version}. The model's digest is `{model.digest}`"
    yield f"Strategy {_code(terms.strategy)}, seed {reading.seed}, {model.origin.round} rounds"
    layout = {name.replace("_", "-"): getattr(reading, name) for name in Layout.model_fields}
    given = [
        _code(f"{name}={','.join(value) if isinstance(value, list) else value}")
        for name, value in layout.items()
        if value
    ]
    if given:
        yield f"The data was read with {', '.join(given)}"
    for name, scale in model.schema_.moments.items():
        if model.schema_.modalities[name].kind == "table" and not terms.noised:
            yield f"The scales of {_code(name)} are from {scale.count} training rows"


def _method(model: Model) -> Iterator[str]:
    terms = model.origin.terms
    yield (
        "Scores are of samples that the data marks as test, or else of a fifth that was held out at"
        " each site, with a `group` on one side. They steered nothing"
    )
    if any(shape.kind == "table" for shape in model.shapes.values()):
        yield (
            "All columns are used, standardised. None is imputed: a gap counts as the mean, and in"
            " an additive model has a term of its own"
        )
    if model.origin.additive:
        yield (
            "The sites share an additive model, with a ridge penalty set by the evidence."
            " `fedsift explain` shows its curves. A site may blend its own models in, by their"
            " held-out training loss"
        )
    if model.schema_.has_two_classes and not model.reading.task:
        event = model.classes[events.position_of_event(model.classes, model.reading.event)]
        yield f"Risks, curves and odds ratios are of {_code(event)}"
    if not model.reading.task:
        shares = "equal" if terms.training.prior == "uniform" else "as in the training samples"
        yield f"No class was resampled. Probabilities take the classes' shares to be {shares}"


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
