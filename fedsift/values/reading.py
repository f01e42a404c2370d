"""How every site of a run reads and embeds its files."""

from typing import Annotated, Literal

from pydantic import Field

from fedsift.common.records import Record
from fedsift.values.names import Kind
from fedsift.values.reading_plan import Form

RULES = 2
"""The rules by which samples are held out and embedded. A model or a run keeps those it began with.

Before 2, the order of a table's rows had a say in which were held out. 0 has other embedders.
"""
USUAL_WINDOW = 128
USUAL_FALSE_ALARMS = 0.01
USUAL_PATIENTS = 3
TABLE_PATIENTS = 5
"""The default `min-class-size`, and what that or more comes to at least for a table."""


class Reading(Record):
    seed: int
    window: Annotated[int, Field(ge=2)]
    stride: Annotated[int, Field(ge=1)]
    ignore: list[str]
    multi_label: bool
    embedders: dict[Kind, str]
    precision: Literal["auto", "float32"]
    min_class_size: int
    rules: Annotated[int, Field(ge=0, le=RULES)] = 0
    label_column: list[str] = []
    group_column: list[str] = []
    split_column: list[str] = []
    time_column: list[str] = []
    class_columns: list[str] = []
    site_column: list[str] = []
    sensor_column: list[str] = []
    time_zone: str = ""
    sample: Form = ""
    file_names: str = ""
    accept: list[str] = []
    text: list[str] = []
    categories: list[str] = []
    numbers: list[str] = []
    missing: list[str] = []
    rate: Annotated[float, Field(ge=0)] = 0.0
    folders: str = ""
    frames: Literal["", "first", "middle"] = ""
    stretch: Literal["", "extremes"] = ""
    """With 'extremes', a float image's far-off values count, and deep colour is cut to 8 bits."""
    stable: bool = False
    """For noise: no sample has a say in another's split, categories or rounding."""
    task: Literal["", "regression", "survival", "anomaly"] = ""
    """What is predicted, if it is no class."""
    duration_column: list[str] = []
    event: str = ""
    normal: list[str] = []
    false_alarms: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Zero stands for the usual rate."""

    @property
    def has_outcomes(self) -> bool:
        """Whether the label is a number, or a time to an event."""
        return self.task in ("regression", "survival")

    @property
    def alarm_rate(self) -> float:
        """The share of ordinary samples that a model's detectors may flag."""
        return self.false_alarms or USUAL_FALSE_ALARMS

    @property
    def is_guarded(self) -> bool:
        """With `min-class-size=1` the study and the owner agree that single samples may leave."""
        return self.min_class_size > 1

    def fewest(self, kind: Kind) -> int:
        """The fewest patients behind what is sent of a modality."""
        if kind == "table" and self.min_class_size >= USUAL_PATIENTS:
            return max(self.min_class_size, TABLE_PATIENTS)
        return self.min_class_size
