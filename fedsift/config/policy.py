"""What a deployed site's owner decides. The coordinator can tighten these, never loosen them."""

import re
import shlex
import unicodedata
from collections.abc import Collection
from typing import Annotated

from pydantic import AfterValidator, Field

from fedsift import limits
from fedsift.common.words import is_named
from fedsift.config.settings import (
    DELTA,
    Count,
    Delta,
    Epsilon,
    Layout,
    Limits,
    Settings,
    listed,
    setting,
)
from fedsift.errors import UserError, nearest
from fedsift.values import Budget, Privacy, Reading, Terms

_REVEALING = (
    *("label_column", "duration_column", "class_columns", "categories", "numbers"),
    *("folders", "file_names", "sensor_column", "sample"),
)
"""With these a coordinator could have patients' names sent to it, as classes, categories or
sensors; or the mean of their record numbers; or a table without a table's guards."""
_ADDED = ("ignore", "group_column", "split_column", "site_column", "text", "missing", "accept")
"""Of these the owner's are added to the study's. The others replace the study's."""
_HARMLESS = ("multi_label", "frames", "accept", "event")
_LARGE_EPSILON = 10
"""Noise takes the place of the smallest sizes. Past this it would hide too little for that."""


class RefusalError(UserError):
    """A refusal whose `reason` is a fixed sentence, which the coordinator may be told."""

    def __init__(self, reason: str, more: str) -> None:
        super().__init__(f"This site tells the coordinator that {reason}. {more}")
        self.reason = reason


def _fingerprints(text: str) -> str:
    if not all(re.fullmatch(r"[0-9a-f]{32}", item) for item in listed(text.lower())):
        raise ValueError("each is a fingerprint of 32 digits, as `fedsift keygen` prints it")
    return text


class Policy(Layout, Limits):
    private: str = setting("", "Modalities from which nothing is ever sent: 'audio, notes'.")
    min_class_size: Count = setting(
        3, "The fewest patients behind what is sent. For a table, 3 and 4 count as 5."
    )
    allow_code: bool = setting(False, "Run a study's own code: a recipe or a module:factory.")
    secure_sum: bool = setting(False, "Take part only in runs with a secure sum.")
    min_sites: Annotated[int, Field(ge=2, le=limits.SUMMED_SITES)] = setting(
        3, "The fewest sites in a secure sum that this one adds to."
    )
    peers: Annotated[str, AfterValidator(_fingerprints)] = setting(
        "", "Fingerprints of the only keys to trust in a sum. Else, all that the authority signs."
    )
    epsilon: Epsilon = setting(
        "none", "Take part only under noise, and spend at most this over all runs and visits."
    )
    delta: Delta = setting(DELTA, "The delta that goes with it.")
    hold: bool = setting(False, "Answer no new study until `fedsift approve` has named it.")
    log_contents: bool = setting(False, "Keep what each reply held, beside the log.")

    def check_privacy(self, terms: Terms) -> None:
        if self.secure_sum and not terms.masked:
            raise RefusalError("its owner requires secure-sum", "The study has none.")
        if self.epsilon != "none" and not terms.noised:
            raise RefusalError("its owner requires epsilon", "The study sets none.")
        epsilon = terms.privacy.epsilon if terms.privacy else None
        has_agreed = self.epsilon != "none" or self.hold or self.allow_code
        if epsilon and epsilon > _LARGE_EPSILON and not has_agreed:
            raise RefusalError(
                f"an epsilon over {_LARGE_EPSILON} needs its owner's consent",
                f"To agree, set epsilon={epsilon:g}.",
            )

    def check_private(self, modalities: Collection[str]) -> None:
        """Refuse a misspelt name, which would share the very modality that it was meant to keep."""
        for name in listed(self.private):
            if name not in modalities:
                hint = nearest(name, modalities)
                raise UserError(
                    f"'private' names '{name}', which is no modality. Did you mean '{hint}'?"
                )

    def check_code(self, reference: str) -> None:
        if not self.allow_code:
            raise UserError(f"The study asks to run '{reference}'. To agree, set allow-code=true.")

    def applied_to(self, reading: Reading) -> Reading:
        """The study's way of reading, with the owner's added to it or in its place."""
        if not self.allow_code:
            self._check_layout(reading)
        merged = {}
        for name, owners in self.layout().items():
            asked = getattr(reading, name)
            merged[name] = [*owners, *asked] if name in _ADDED else owners or asked
        min_class_size = max(reading.min_class_size, self.min_class_size)
        return reading.but(**merged, min_class_size=min_class_size)

    def _check_layout(self, reading: Reading) -> None:
        """Refuse a way of reading that could reveal more, unless the owner has set it too."""
        layout = self.layout()
        if reading.stable:  # under epsilon, any setting could dissolve the groups
            guarded = [name for name in layout if name not in _HARMLESS]
        elif self.private:  # `text` could move a column out of a private table
            guarded = [*_REVEALING, "text"]
        else:
            guarded = [*_REVEALING]

        for column in [*layout["group_column"], "group"]:
            if is_named(column, reading.ignore) and not is_named(column, layout["ignore"]):
                raise UserError(
                    f"The study asks to read the data with ignore={column}, which tells patients"
                    " apart. To agree, set that."
                )
        pairs = []
        for name in guarded:
            asked = getattr(reading, name)
            agreed = set(asked) <= set(layout[name]) if name in _ADDED else bool(layout[name])
            if asked and not agreed:
                value = asked if isinstance(asked, str) else ",".join(asked)
                pairs.append(f"{name.replace('_', '-')}={value}")
        if pairs:
            raise UserError(
                f"The study asks to read the data with {' and '.join(pairs)}. To agree, set that"
                f" here too: --set {' --set '.join(map(shlex.quote, pairs))}"
            )


def privacy_of(study: Settings) -> Privacy | None:
    if not study.guarded:
        return None
    return Privacy(
        epsilon=None if study.epsilon == "none" else study.epsilon,
        delta=study.delta,
        secure_sum=study.secure_sum,
        classes=sorted({unicodedata.normalize("NFC", label) for label in listed(study.classes)}),
    )


def budget_of(settings: Limits) -> Budget:
    limits_by_name = {}
    for name in Limits.model_fields:
        limit = getattr(settings, name)
        limits_by_name[name.replace("budget_", "")] = None if limit == "none" else limit
    return Budget(**limits_by_name)
