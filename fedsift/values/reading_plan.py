"""What a site's files and columns were decided to be. It holds no cell and no file's name."""

from collections.abc import Iterable
from typing import Literal, Self

from fedsift.common.records import Record
from fedsift.values.names import Kind

Form = Literal["", "row", "window", "file"]
"""What a sample is."""
Role = Literal[
    "site", "sample", "label", "class", "group", "split", "id", "sensor", "clock", "start", "end",
    "duration", "follow-up", "numbers", "categories", "blanks", "channel", "unused", Kind,
]  # fmt: skip


class Decision(Record):
    role: Role
    name: str
    """Of a column or an array. For anything else it is a description, and `is_column` is off."""
    reason: str = ""
    setting: str = ""
    """What changes it."""
    modality: str = ""
    channel: str = ""
    is_column: bool = True


class ReadingPlan(Record):
    sample: Form = ""
    folders: str = ""
    """The role of each level of folders, as in the setting."""
    decisions: list[Decision] = []

    def having(self, *roles: Role) -> list[Decision]:
        """The decisions on columns that have these roles."""
        return [each for each in self.decisions if each.role in roles and each.is_column]

    def columns(self, *roles: Role) -> list[str]:
        return [decision.name for decision in self.having(*roles)]

    def column(self, role: Role) -> str:
        """The first column with this role. Empty if there is none."""
        return next(iter(self.columns(role)), "")

    @classmethod
    def joined(cls, plans: Iterable[Self]) -> Self:
        """One plan for several files or steps, with each decision once."""
        sample: Form = ""
        folders = ""
        decisions: dict[tuple[str, str, str], Decision] = {}
        for plan in plans:
            sample, folders = sample or plan.sample, folders or plan.folders
            for each in plan.decisions:
                decisions.setdefault((each.role, each.name, each.modality), each)
        return cls(sample=sample, folders=folders, decisions=[*decisions.values()])
