"""The values that messages and stored records are both made of.

A change to one of them changes the protocol and the stored format alike, so it needs a migration.
"""

from fedsift.values.names import JOINT, ByteCount, Kind, Name, Natural, Token
from fedsift.values.reading import RULES, Reading
from fedsift.values.reading_plan import Decision, Form, ReadingPlan, Role
from fedsift.values.schema import Moments, Schema, Shape, same_rate
from fedsift.values.sites import Advert, Credential, FinalScores, Peer, Profile
from fedsift.values.summaries import (
    ClassMeans,
    Contribution,
    Factor,
    Pooled,
    Prior,
    Quantised,
    Signature,
    Total,
    WideSummary,
)
from fedsift.values.terms import Budget, Plan, Privacy, Terms, Training

__all__ = [
    "JOINT", "RULES", "Advert", "Budget", "ByteCount", "ClassMeans", "Contribution", "Credential",
    "Decision", "Factor", "FinalScores", "Form", "Kind", "Moments", "Name", "Natural", "Peer",
    "Plan", "Pooled", "Prior", "Privacy", "Profile", "Quantised", "Reading", "ReadingPlan", "Role",
    "Schema", "Shape", "Signature", "Terms", "Token", "Total", "Training", "WideSummary",
    "same_rate",
]  # fmt: skip
