"""Every setting of a study, and errors that name the key at fault."""

import re
import zoneinfo
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from fedsift import limits
from fedsift.errors import UserError, nearest
from fedsift.values.reading import USUAL_FALSE_ALARMS, USUAL_WINDOW

Config = dict[str, bool | int | float | str]
Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]

Epsilon = Annotated[float, Field(ge=0.01, le=1000)] | Literal["none"]
Delta = Annotated[float, Field(ge=1e-30, le=0.01)]
DELTA = 1e-5

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def parse_bytes(value: Any) -> Any:
    """Turn a size such as '100kB' into bytes. Anything else is left for pydantic to judge."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", str(value).lower())
    if not match or match[2] not in _UNITS:
        return value
    return round(float(match[1]) * _UNITS[match[2]])


Bytes = Annotated[
    Annotated[int, Field(ge=0, le=limits.BUDGET)] | Literal["none"], BeforeValidator(parse_bytes)
]


_NOT_LISTS = ("multi_label", "sample", "time_zone", "folders", "file_names", "frames", "event")
"""Every other field of `Layout` is a comma-separated list."""


def _parse_folder_roles(text: str) -> str:
    """Check and normalise the `folders` setting, such as 'split/*/label'."""
    if not text.strip():
        return ""
    roles = [role.strip() for role in text.lower().strip("/ ").split("/")]
    named = [role for role in roles if role != "*"]
    if not set(named) <= {"split", "label", "group"} or len(set(named)) < len(named):
        raise ValueError("each level is split, label, group or *, and each word stands once")
    return "/".join(roles)


def _parse_file_names(text: str) -> str:
    roles = re.findall(r"\{(.*?)\}", text)
    if not set(roles) <= {"split", "label", "group", "sensor"} or len(set(roles)) < len(roles):
        raise ValueError("it may hold {split}, {label}, {group} and {sensor}, each once")
    return text.strip()


def _parse_time_zone(text: str) -> str:
    if text and text not in zoneinfo.available_timezones():
        hint = nearest(text, zoneinfo.available_timezones())
        raise ValueError(f"there is no such zone. The nearest is {hint}")
    return text


def setting(default: Any, description: str) -> Any:
    """A field whose description appears in `fedsift init` and in the docs."""
    return Field(default=default, description=description)


def listed(text: str) -> list[str]:
    """The items of a comma-separated setting. Flower's config has no lists."""
    return [item.strip() for item in text.split(",") if item.strip()]


class Options(BaseModel):
    """A set of kebab-case settings. Each strategy subclasses this for its own."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
    )

    @classmethod
    def keys(cls) -> dict[str, FieldInfo]:
        """The fields, by their kebab-case keys."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def parse(cls, config: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate `config`, or raise one UserError that lists every fault."""
        try:
            return cls.model_validate(config, by_name=False)
        except ValidationError as error:
            faults: dict[str, str] = {}
            for fault in error.errors():
                key = str(fault["loc"][0])
                faults.setdefault(key, cls._explain(prefix, key, config[key], fault["msg"]))
            raise UserError("\n".join(faults.values())) from None

    @classmethod
    def under(cls, name: str, config: Mapping[str, Any]) -> Self:
        """Parse the options whose keys in `config` start with a strategy's name and a dot."""
        prefix = f"{name}."
        options = {
            key.removeprefix(prefix): value
            for key, value in config.items()
            if key.startswith(prefix)
        }
        return cls.parse(options, prefix)

    @classmethod
    def _explain(cls, prefix: str, key: str, value: object, cause: str) -> str:
        """The message for one fault, which suggests the nearest key or choice."""
        fields = cls.keys()
        if key not in fields:
            hint = f"Did you mean '{prefix}{nearest(key, fields)}'?" if fields else "Remove it."
            return f"Unknown setting '{prefix}{key}'. {hint}"
        message = f"Setting '{prefix}{key}' cannot be {value!r}: {cause.lower()}."
        choices = words_in(fields[key].annotation)
        if choices and str(value)[:1].isalpha():
            message += f" Did you mean '{nearest(str(value), choices)}'?"
        return message


def words_in(annotation: Any) -> list[str]:
    """The strings that the `Literal`s within a type annotation allow."""
    if isinstance(annotation, str):
        return [annotation]
    return [word for inner in get_args(annotation) for word in words_in(inner)]


class Limits(Options):
    """Byte limits for one site. A study and a site's owner may both set them."""

    budget_up: Bytes = setting("none", "Bytes that a site may send in the run, such as '100kB'.")
    budget_down: Bytes = setting("none", "Bytes that a site may receive in the run.")
    round_budget_up: Bytes = setting("none", "Bytes that a site may send in one round.")
    round_budget_down: Bytes = setting("none", "Bytes that a site may receive in one round.")


class Layout(Options):
    """How a site's files are to be understood. A study and a site's owner may both say."""

    ignore: str = setting("", "Files and columns to leave out, as patterns: '*_mask*, notes'.")
    multi_label: bool = setting(False, "A sample may have several labels, written 'a|b'.")
    sample: Literal["auto", "row", "window", "file"] = setting(
        "auto", "What a sample is: a table's row, a recording's window, or a whole recording."
    )
    site_column: str = setting("", "The column that splits one table into simulated sites.")
    label_column: str = setting("", "Other names for the 'label' column or array: 'diagnosis, dx'.")
    duration_column: str = setting("", "For survival: the time to the event, or to last contact.")
    event: str = setting("", "Of two labels, the one that means the event. Else 1, yes or died.")
    normal: str = setting("", "For anomalies: the labels that mean normal. Else normal, ok or 0.")
    class_columns: str = setting("", "A label that has a column of 0 and 1 for each class.")
    group_column: str = setting("", "The same for 'group': what must not cross the split.")
    split_column: str = setting("", "The same for 'split'.")
    time_column: str = setting("", "A recording's clocks, the best first, or 'none'. Else a guess.")
    time_zone: Annotated[str, AfterValidator(_parse_time_zone)] = setting(
        "", "Of the times that state none, such as 'Europe/Paris' or 'UTC'."
    )
    sensor_column: str = setting(
        "", "In a recording with a row per reading, what names the sensor."
    )
    text: str = setting("", "Columns that are prose, whatever they look like, as patterns.")
    categories: str = setting("", "Columns that are categories, whatever they look like.")
    numbers: str = setting(
        "", "Columns of numbers that are input, though they look like identifiers."
    )
    missing: str = setting("", "Codes for a missing value, in all columns or one: '-9, weight:0'.")
    folders: Annotated[str, AfterValidator(_parse_folder_roles)] = setting(
        "", "What each level of folders names: 'split/label/group', with * for neither."
    )
    file_names: Annotated[str, AfterValidator(_parse_file_names)] = setting(
        "",
        "What files' names hold: '{group}_*', with {label}, {split} or {sensor}. '*' is nothing.",
    )
    frames: Literal["refuse", "first", "middle"] = setting(
        "refuse", "What to use of an image file with several frames or pages."
    )
    accept: str = setting(
        "", "Problems that are meant: 'shared-patients', 'labels', or columns that tell the label."
    )

    def layout(self) -> dict[str, Any]:
        """These settings as the fields of a `Reading`."""
        fields = {}
        for name in Layout.model_fields:
            value = getattr(self, name)
            fields[name] = value if name in _NOT_LISTS else listed(value)
        if self.frames == "refuse":
            fields["frames"] = ""
        if self.sample == "auto":
            fields["sample"] = ""
        return fields


class Settings(Layout, Limits):
    """The core settings. A strategy's own are in its `Options`, under its name."""

    strategy: str = setting("sift", "A built-in strategy, or module:Class.")
    data: str = setting("", "Simulated sites' data: a folder with one entry per site, or 'watch'.")
    out: str = setting("auto", "Folder for the outputs. 'auto' is a new folder under runs/.")
    resume: bool = setting(False, "Go on from the checkpoint in the output folder.")
    rounds: Annotated[int, Field(ge=0)] | Auto = setting(
        "auto", "Rounds after enrolment. 'auto' is 30; sift stops sooner, once they no longer help."
    )
    seed: Annotated[int, Field(ge=0, lt=2**63)] = setting(0, "Seeds splits, training, selection.")
    sites: Annotated[int, Field(ge=1, le=limits.SITES)] | Auto = setting(
        "auto", "Sites to wait for, or to split a pooled data set into."
    )

    task: Literal["classification", "regression", "survival", "anomaly"] = setting(
        "classification", "Predict a class, a number or a time to an event, or detect anomalies."
    )
    false_alarms: Annotated[float, Field(ge=1e-6, le=0.5)] = setting(
        USUAL_FALSE_ALARMS,
        "The share of normal samples that may be called anomalies or unfamiliar.",
    )
    effects: bool = setting(False, "Also fit a table's plain regression, and write effects.csv.")
    subgroups: str = setting("", "Columns of the table by which the scores are split: 'sex, age'.")
    validated: str = Field(
        default="",
        alias="validate",
        description="A model's folder. Each site scores that model, and nothing is trained.",
    )

    window: Annotated[int, Field(ge=2)] = setting(
        USUAL_WINDOW, "Rows per sample cut from a recording."
    )
    stride: Count | Auto = setting("auto", "Rows between windows. 'auto' is half a window.")
    rate: Annotated[float, Field(gt=0, le=1e9)] | Auto = setting(
        "auto", "Rows per second to which signals with a clock are resampled. 'auto' keeps theirs."
    )

    dirichlet: Positive | Auto = setting(
        "auto", "Label skew when splitting a pooled data set. 'auto' is 0.1; 1000 is almost none."
    )
    labels_per_class: Count | Literal["all"] = setting(
        "all", "Experiment: each site keeps only its first few training samples of each class."
    )
    classes_per_site: Count | Literal["all"] = setting(
        "all", "Experiment: each site trains on this many of its classes and is tested on all."
    )
    keep_unlabelled: bool = setting(
        False, "Experiment: the samples that the last two take away stay, without their labels."
    )
    unlabelled_sites: str = setting(
        "", "Experiment: these sites' training samples lose their labels: 'site-a, clinic-*'."
    )
    missing_modalities: Annotated[float, Field(ge=0, lt=1)] = setting(
        0.0, "Experiment: the chance that a site lacks a modality. Each keeps at least one."
    )

    embedder: str = setting(
        "facebook/dinov2-small",
        "For images: a timm or Hugging Face model, a local folder, or module:factory.",
    )
    text_embedder: str = setting("sentence-transformers/all-MiniLM-L6-v2", "The same, for text.")
    audio_embedder: str = setting("openai/whisper-tiny", "The same, for audio.")
    precision: Literal["auto", "float32"] = setting(
        "auto", "'auto' embeds in 16 or 8 bits where the hardware is faster at it."
    )
    min_class_size: Count = setting(
        3, "The fewest patients behind what is sent. For a table, 3 and 4 count as 5."
    )

    secure_sum: bool = setting(False, "The coordinator learns only totals over the sites.")
    epsilon: Epsilon = setting("none", "Differential privacy: the most that the run may spend.")
    delta: Delta = setting(DELTA, "The chance that goes with epsilon. Keep it under 1 / patients.")
    classes: str = setting(
        "", "With either: the classes, so that no site names its own. Deployed, epsilon needs them."
    )

    encoder: str = setting(
        "auto", "head, mlp, cnn, lstm, resnet9, batch-norm, a timm model, or module:factory."
    )
    image_size: Annotated[int, Field(ge=8, le=2048)] = setting(
        64, "Side in pixels for encoders that read images themselves."
    )
    epochs: Count = setting(2, "Passes over a site's samples each time it trains.")
    batch_size: Count = setting(32, "Samples per step. A head takes them all at once.")
    optimizer: Literal["adam", "sgd"] = setting("adam", "For every encoder but a head.")
    learning_rate: Positive = setting(0.003, "For every encoder but a head, which finds its own.")
    fusion: Literal["auto", "weighted", "linear", "forest", "sum"] = setting(
        "auto", "A site's private model. 'auto' is the strategy's choice."
    )
    prior: Literal["local", "uniform"] = setting(
        "local", "'uniform' if a site's labels do not reflect the classes that it will meet."
    )
    codec: Literal["auto", "none", "int8", "int4"] = setting(
        "auto", "Compression of encoders, both ways. 'auto' is the strategy's choice."
    )

    tracker: str = setting(
        "", "Also send each round's figures to 'tensorboard', 'tensorboard:FOLDER' or 'mlflow:URI'."
    )

    wait: Positive = setting(1800.0, "Seconds to wait for sites to connect and enrol.")
    deadline: Positive = setting(600.0, "Seconds that a site has to answer within a round.")
    quorum: Share = setting(0.5, "The share of sites that must answer for a round to count.")

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """The core settings in a Flower run config, which also holds strategies' options."""
        return cls.parse({key: value for key, value in config.items() if "." not in key})

    @property
    def guarded(self) -> bool:
        """Whether the run uses a secure sum or differential privacy."""
        return self.secure_sum or self.epsilon != "none"

    @property
    def most_rounds(self) -> int:
        return 30 if self.rounds == "auto" else self.rounds

    def out_folder(self, run_id: int) -> str:
        """Where a run writes. Both apps work this out, and must agree."""
        return f"runs/{run_id}" if self.out == "auto" else self.out


DEMO: Config = {"data": "watch", "classes-per-site": 4, "prior": "uniform"}
