"""The terms of a run: all that a coordinator asks of a site, stated before anything is sent."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedsift import limits
from fedsift.common.records import Record
from fedsift.errors import UserError
from fedsift.values.names import ByteCount, Name
from fedsift.values.reading import Reading


class Plan(Record):
    """What a strategy asks of sites."""

    signature: Literal["none", "classes", "mean", "subspace"] = "none"
    """What sites send to be grouped by: class means, one mean, or leading singular vectors."""
    head_start: bool = False
    """Under sift, a site starts from what the other sites' signatures say."""
    train: Literal["before-bid", "on-collect"] = "before-bid"
    upload: Literal["with-offer", "on-collect", "never"] = "on-collect"
    impact: bool = False
    """Put Shapley impact in the bid."""
    fusion: Literal["weighted", "linear", "forest", "sum"] = "linear"
    bits: Literal[4, 8, 32] = 32

    def but(self, **changes: Any) -> Self:
        if unknown := changes.keys() - Plan.model_fields.keys():
            raise UserError(
                f"A plan has no field '{min(unknown)}', only {', '.join(Plan.model_fields)}."
                " CHANGELOG.md says what has replaced earlier ones."
            )
        return super().but(**changes)


class Training(Record):
    """Which encoders sites have, and how they fit them."""

    encoder: str
    signal_encoder: Literal["cnn", "head"] = "cnn"
    """What signals get when `encoder` does not name something for them."""
    joint: Literal["inputs", "features", "decisions"] | None = None
    """Train one encoder over all modalities, which it fuses at this depth."""
    joint_from: int = 0
    """Before this round, each branch of a joint encoder is its modality's own encoder."""
    candidates: Annotated[int, Field(ge=1)] = 1
    """Hold this many encoders per modality, and use the one with the lowest loss."""
    keep_trained: bool = False
    """Keep what was trained here until the coordinator delivers something newer."""
    image_size: int
    epochs: int
    batch_size: int
    optimizer: Literal["adam", "sgd"]
    learning_rate: float
    prior: Literal["local", "uniform"]


class Privacy(Record):
    """How a run hides each site's sums."""

    epsilon: Annotated[float, Field(ge=0.01, le=1000)] | None
    delta: Annotated[float, Field(ge=1e-30, le=0.01)]
    secure_sum: bool
    classes: Annotated[list[Name], Field(max_length=limits.CLASSES)] = []

    @model_validator(mode="after")
    def _hides(self) -> Self:
        if not (self.epsilon or self.secure_sum):
            raise ValueError("privacy needs noise or a secure sum")
        return self


class Terms(Record):
    """A site agrees to these once. They decide which requests it answers, and with what."""

    strategy: str
    rounds: int
    standing: bool = False
    """Sites visit in turn, and the schema may change between visits."""
    privacy: Privacy | None = None
    reading: Reading
    plan: Plan
    training: Training
    method: str = ""
    recipe: str = ""
    statistics: list[str] = []
    """The classes that a site runs, as module:name. An empty name is the plain one."""
    options: dict[str, Any] = {}
    """The strategy's options, if it has a method or a recipe of its own."""
    effects: bool = False
    subgroups: list[str] = []
    validated: str = ""
    """A model that sites only score: packed, and in base 64."""

    @property
    def is_summed(self) -> bool:
        """Whether all that sites add goes into statistics, with no contributions or encoders."""
        return bool(self.privacy or self.reading.has_outcomes or self.validated)

    @property
    def exact_settings(self) -> list[str]:
        """The settings in use that need exact sums from sites that are online together."""
        given = {
            f"task={self.reading.task}": self.reading.has_outcomes,
            "effects": self.effects,
            "subgroups": self.subgroups,
            "validate": self.validated,
        }
        return [setting for setting, value in given.items() if value]

    @property
    def noised(self) -> bool:
        return self.privacy is not None and self.privacy.epsilon is not None

    @property
    def masked(self) -> bool:
        return self.privacy is not None and self.privacy.secure_sum


class Budget(Record):
    """Limits on a site's payload bytes. None is no limit."""

    up: ByteCount | None
    down: ByteCount | None
    round_up: ByteCount | None
    round_down: ByteCount | None

    def within(self, other: "Budget") -> "Budget":
        """The smaller of each limit."""
        smaller = {}
        for name, limit in self:
            given = [value for value in (limit, getattr(other, name)) if value is not None]
            smaller[name] = min(given, default=None)
        return Budget(**smaller)
