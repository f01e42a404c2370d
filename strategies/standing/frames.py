"""When a frame is revised.

Sums cannot be moved from one frame to another; only their site can make them anew. So a better
frame is first proposed. Visitors then send their sums in both, and the new one takes over once it
has nearly everyone's.
"""

import hashlib
import time
from collections.abc import Mapping, Sequence

import numpy as np

from fedsift.protocol import Description
from fedsift.schema import agreement, tables
from fedsift.values import Moments, Plan, Schema, Shape
from strategies.standing.archive import Frame

GROWTH = 1.25
"""A frame is outdated once this many times its founders have the modality,"""
DRIFT = 0.25
"""or once a channel's mean has moved by this many deviations, or its deviation by this share."""
ENOUGH = 0.9
"""The share of the contributing sites from which a proposal takes over, if it lacks no class."""
LONGEST_WAIT = 28 * 86_400
"""After this a proposal takes over with half of them, and from a tainted frame with any."""


def ideal(sites: Sequence[Description], plan: Plan) -> dict[str, Frame]:
    """The frames that an ordinary run of these sites would have."""
    built, found = agreement.build(sites, plan), {}
    for name, shape in built.modalities.items():
        content = {"shape": shape, "moments": built.moments.get(name), "wide": built.wide.get(name)}
        digest = hashlib.sha256(b"".join(each.pack() for each in content.values() if each))
        digest.update(name.encode())
        founders = sum(name in site.modalities for site in sites)
        about = {"id": digest.hexdigest()[:16], "founders": founders, "since": time.time()}
        found[name] = Frame.model_validate(content | about)
    return found


def revised(held: list[Frame], wanted: Frame, costly: bool) -> list[Frame]:
    """The frame in use and the proposal, given the ideal one. Under noise a new one is `costly`."""
    if not held or held[0].id == wanted.id:
        return [wanted]
    if held[-1].id == wanted.id:
        return [held[0], wanted.but(since=held[-1].since)]
    if not (_is_unfit if costly else _is_outdated)(held[-1], wanted):
        return held
    overdue = held[0].tainted and len(held) > 1  # a new proposal must not put an erasure off
    return [held[0], wanted.but(since=held[1].since) if overdue else wanted]


def is_old(proposal: Frame) -> bool:
    return time.time() > proposal.since + LONGEST_WAIT


def is_ripe(held: list[Frame], covered: int, awaited: int, lacks_class: bool) -> bool:
    share = covered / max(covered + awaited, 1)
    overdue = is_old(held[1]) and (held[0].tainted or share >= 0.5)
    return not awaited or (share >= ENOUGH and not lacks_class) or overdue


def anonymised(frame: Frame, left: Shape) -> Frame:
    """Without the names of columns and categories that no site has any more.

    Each keeps its place, so that the other sites' sums still hold until the frame is replaced.
    """
    if not frame.shape.flexible:
        return frame
    channels, columns = set(left.channels), tables.by_column(left.channels)
    names, moments = list(frame.shape.channels), frame.moments
    kept = np.array([tables.column_of(name) in columns for name in names])
    for at, name in enumerate(names):
        if name not in channels:
            blank = f"(erased {at})"
            names[at] = tables.channel(tables.column_of(name), blank) if kept[at] else blank
    if moments and not kept.all():
        counts = moments.count if moments.counts is None else moments.counts
        moments = moments.but(
            mean=moments.mean * kept, variance=moments.variance * kept, counts=counts * kept
        )
    return frame.but(shape=frame.shape.but(channels=names), moments=moments)


def schema_of(frames: Mapping[str, Frame], classes: list[str], multi_label: bool) -> Schema:
    return Schema(
        classes=classes,
        multi_label=multi_label,
        modalities={name: frames[name].shape for name in sorted(frames)},
        moments={name: frame.moments for name, frame in frames.items() if frame.moments},
        wide={name: frame.wide for name, frame in frames.items() if frame.wide},
    )


def _is_outdated(frame: Frame, wanted: Frame) -> bool:
    loose = {"length": wanted.shape.length} if wanted.shape.ragged else {}
    return (
        frame.tainted
        or frame.shape.but(**loose) != wanted.shape
        or wanted.founders >= GROWTH * frame.founders
        or _has_moved(frame.moments, wanted.moments)
        or _has_moved(frame.wide, wanted.wide)
    )


def _is_unfit(frame: Frame, wanted: Frame) -> bool:
    """Every site would spend its epsilon again, so the new frame must know half as much more."""
    old, new = (
        0 if not m else len(m.mean) if m.counts is None else np.count_nonzero(m.counts)
        for m in (frame.moments, wanted.moments)
    )
    return bool(frame.tainted or new > 1.5 * old or agreement.mismatch(wanted.shape, frame.shape))


def _has_moved(old: Moments | None, new: Moments | None) -> bool:
    if old is None or new is None:
        return old is not new
    before, after = np.sqrt(old.variance), np.sqrt(new.variance)
    moved = np.maximum(np.abs(new.mean - old.mean), np.abs(after - before))
    return bool((moved > DRIFT * np.maximum(before, after) + 1e-6 * np.abs(old.mean)).any())
