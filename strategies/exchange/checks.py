"""The coordinator's checks on replies. Both schedulers open every reply with `open_reply`.

A secure sum also checks the lengths of its own shares, and a round that uploads were asked for.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, TypeVar

import numpy as np
from flwr.app import Message

from fedsift.common.records import Weights
from fedsift.maths import metrics
from fedsift.protocol import VERSION, Description, Refusal, Reply, Summand
from fedsift.protocol.transport import unwrap
from fedsift.scores.sheet import ScoreSheet
from fedsift.storage.checkpoint import PartState
from fedsift.values import Contribution, FinalScores, Profile, Schema, Terms
from strategies.aggregation import Query
from strategies.hooks import Update
from strategies.maths.averaging import norm
from strategies.method import Method

R = TypeVar("R", bound=Reply)

LARGEST_DESCRIPTION = 2**23
ABSURD = 20
"""An update this many times the size of both the weights and the other updates is refused."""


def open_reply(message: Message | None, kind: type[R], largest: int) -> tuple[R, int]:
    """The reply and its size. Raises ValueError, saying why, if there is no valid one.

    Unpacking checks each field's type and range, and that every array is finite.
    """
    if message is None:
        raise ValueError("it missed the deadline")
    if message.has_error():
        reason = (message.error.reason or "").strip()
        raise ValueError("".join(filter(str.isprintable, reason[:300])).rstrip("."))
    blob = unwrap(message.content)
    if len(blob) > largest:
        raise ValueError(
            f"its reply has {len(blob):,} bytes, over the {largest:,} that can be right"
        )
    try:
        return kind.unpack(blob), len(blob)
    except ValueError:
        raise ValueError(f"its reply is not a valid {kind.__name__} record") from None


def error_code(message: Message | None) -> int | None:
    return message.error.code if message and message.has_error() else None


def is_from_site(message: Message | None) -> bool:
    """Whether the site itself said this, and not Flower for a site that is gone."""
    if message is None:
        return False
    codes = Refusal.UNABLE, Refusal.HELD, Refusal.DISK
    return message.has_content() or error_code(message) in codes


def outcome_of(message: Message | None) -> Literal["refused", "early"]:
    """How a site is sent away that answered so: for good, or to try again later."""
    return "early" if error_code(message) == Refusal.DISK else "refused"


def profile_in(description: Description, registered: str) -> Profile:
    """The site's profile. Raises ValueError unless it has our version and its key's name."""
    profile = description.profile
    if description.version != VERSION:
        raise ValueError(f"it speaks protocol {description.version}; upgrade fedsift")
    if profile is None:
        raise ValueError("it did not describe its data")
    if registered not in ("", profile.name):
        raise ValueError(f"it gave the name {profile.name!r}, which is not its key's")
    return profile


def summand_fits(reply: Summand, query: Query) -> bool:
    return reply.statistic == query.name and len(reply.vector) == query.format.size


def contributions_fit(
    contributions: Mapping[str, Contribution], site: Profile, schema: Schema, method: Method
) -> bool:
    """Whether they are of the site's modalities, and have the sizes that the schema calls for."""
    return all(
        name in site.modalities
        and method.accepts(contribution, schema.modalities[name], len(schema.classes))
        for name, contribution in contributions.items()
    )


def scores_add_up(scores: FinalScores, site: Profile, schema: Schema, terms: Terms) -> bool:
    """Whether the counts could be those of the site's test samples."""
    if (sums := scores.sums) is not None:
        is_in_range = (
            np.abs(sums).max(initial=0) < 1e100 and sums.shape == ScoreSheet(schema, terms).shape
        )
        if not (is_in_range and sums[0, 0, 0] == site.n_test):
            return False
    if terms.reading.task:
        return True
    count, classes = site.n_test, len(schema.classes)
    first_class = np.eye(1, classes, dtype=bool)
    one_sample = schema.labelling.confusion(first_class, first_class)
    least_gained = max(scores.correct - scores.alone_correct, 0)
    most_gained = min(scores.correct, count - scores.alone_correct)
    alone = scores.histograms if scores.alone_histograms is None else scores.alone_histograms
    return (
        scores.confusion.shape == one_sample.shape
        and scores.histograms.shape == alone.shape == (classes, 2, metrics.BINS)
        and min(scores.confusion.min(), scores.histograms.min(), alone.min()) >= 0
        and scores.confusion.sum() == count * one_sample.sum()
        and scores.histograms.sum() == count * classes >= alone.sum()
        and max(scores.correct, scores.alone_correct, scores.majority_correct, scores.rare) <= count
        and scores.rare_correct <= scores.rare
        and (scores.gained is None or least_gained <= scores.gained <= most_gained)
    )


def faulty_updates(
    name: str, part: PartState, updates: Sequence[Update]
) -> Iterator[tuple[str, str]]:
    """The sites whose updates have wrong shapes, are not finite or are absurdly large, and why."""
    like = part.encoders[0].weights

    def size_of(arrays: Weights) -> float:
        return norm({key: array for key, array in arrays.items() if like[key].dtype.kind == "f"})

    sizes = {}
    for update in updates:
        try:
            sizes[update.site] = size_of(update.difference())
        except ValueError as error:
            yield update.site, f"its update of {name!r}: {error}"

    median = sorted(sizes.values())[(len(sizes) - 1) // 2] if len(sizes) > 1 else 0
    weight_sizes = [size_of(encoder.weights) for encoder in part.encoders]
    for site, size in sizes.items():
        if size > ABSURD * max(weight_sizes[part.members[site]], median, 1):
            yield site, f"its update of {name!r} is absurdly large (norm {size:.3g})"
