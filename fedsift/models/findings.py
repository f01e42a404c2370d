"""What a model has learned of a table's columns, kept beside it for people to read."""

from fedsift.common.records import Record


class Curve(Record):
    """How one column moves the additive model's score, with all others held still.

    The score is zero at a number's mean, and at the commonest category.
    """

    column: str
    measure: str
    """Such as an odds ratio."""
    is_log: bool
    """A score is the measure's logarithm."""
    points: list[float] = []
    levels: list[str] = []
    """Where it is given: at these values, or else for these categories."""
    scores: list[float]
    errors: list[float]


class Effect(Record):
    """One term of the plain regression. Without an estimate, `note` says why there is none."""

    term: str
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    note: str = ""


class Effects(Record):
    measure: str
    """What an estimate is, such as an odds ratio."""
    terms: list[Effect]
    notes: list[str]
