"""When a standing federation's frame is revised.

Sums cannot be moved from one frame to another; only their site can make them anew. So a better
frame is first proposed. Visitors then send their sums in both, and the new one takes over once it
has nearly everyone's. A modality's `frames` are the one in use, and then any proposal.
"""

import hashlib
import time
from collections.abc import Mapping, Sequence

import numpy as np

from fedsift.schema import agreement, tables
from fedsift.storage.standing import Frame
from fedsift.values import Moments, Profile, Schema, Shape

GROWTH = 1.25
"""A frame is outdated once this many times its founders have the modality,"""
DRIFT = 0.25
"""or once a channel's mean has moved by this many deviations, or its deviation by this share."""
WORTH_EPSILON = 1.5
"""Under noise every site would spend again, so a new frame must know this many times as much."""
ENOUGH = 0.9
"""The share of the contributing sites from which a proposal takes over, if it lacks no class."""
LONGEST_WAIT = 28 * 86_400
"""After this a proposal takes over with half of them, and from a tainted frame with any."""


def ideal(sites: Sequence[Profile], framed: bool) -> dict[str, Frame]:
    """The frames that an ordinary run of these sites would have."""
    schema = agreement.build(sites, framed)
    frames = {}
    for name, shape in schema.modalities.items():
        moments, wide = schema.moments.get(name), schema.wide.get(name)
        content = b"".join(record.pack() for record in (shape, moments, wide) if record)
        frames[name] = Frame(
            id=hashlib.sha256(content + name.encode()).hexdigest()[:16],
            shape=shape,
            moments=moments,
            wide=wide,
            founders=sum(name in site.modalities for site in sites),
            since=time.time(),
        )
    return frames


def revised(frames: list[Frame], wanted: Frame, noised: bool) -> list[Frame]:
    """The frame in use and the proposal, given the ideal one."""
    if not frames or frames[0].id == wanted.id:
        return [wanted]
    in_use, latest = frames[0], frames[-1]
    if latest.id == wanted.id:
        return [in_use, wanted.but(since=latest.since)]
    is_due = _is_unfit(latest, wanted) if noised else _is_outdated(latest, wanted)
    if not is_due:
        return frames
    if in_use.tainted and len(frames) > 1:  # a new proposal must not put an erasure off
        wanted = wanted.but(since=latest.since)
    return [in_use, wanted]


def is_old(proposal: Frame) -> bool:
    return time.time() > proposal.since + LONGEST_WAIT


def is_ripe(frames: list[Frame], covered: int, awaited: int, lacks_class: bool) -> bool:
    """Whether the proposal takes over, with so many sites' sums in it and so many awaited."""
    in_use, proposal = frames
    share = covered / max(covered + awaited, 1)
    overdue = is_old(proposal) and (in_use.tainted or share >= 0.5)
    return not awaited or (share >= ENOUGH and not lacks_class) or overdue


def anonymised(frame: Frame, remaining: Shape) -> Frame:
    """The frame without the names of columns and categories that no site has any more.

    Each keeps its place, so that the other sites' sums still hold until the frame is replaced.
    """
    if not frame.shape.flexible:
        return frame
    channels, columns = set(remaining.channels), tables.by_column(remaining.channels)
    names = list(frame.shape.channels)
    kept = np.array([tables.column_of(name) in columns for name in names])
    for index, name in enumerate(names):
        if name not in channels:
            blank = f"(erased {index})"
            names[index] = tables.channel(tables.column_of(name), blank) if kept[index] else blank

    moments = frame.moments
    if moments and not kept.all():
        moments = moments.but(
            mean=moments.mean * kept,
            variance=moments.variance * kept,
            counts=moments.channel_counts * kept,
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
    shape = frame.shape.but(length=wanted.shape.length) if wanted.shape.ragged else frame.shape
    return (
        frame.tainted
        or shape != wanted.shape
        or wanted.founders >= GROWTH * frame.founders
        or _has_moved(frame.moments, wanted.moments)
        or _has_moved(frame.wide, wanted.wide)
    )


def _is_unfit(frame: Frame, wanted: Frame) -> bool:
    knows_more = _scaled_channels(wanted) > WORTH_EPSILON * _scaled_channels(frame)
    return bool(frame.tainted or knows_more or agreement.mismatch(wanted.shape, frame.shape))


def _scaled_channels(frame: Frame) -> int:
    return int(np.count_nonzero(frame.moments.channel_counts)) if frame.moments else 0


def _has_moved(old: Moments | None, new: Moments | None) -> bool:
    if old is None or new is None:
        return old is not new
    before, after = np.sqrt(old.variance), np.sqrt(new.variance)
    moved = np.maximum(np.abs(new.mean - old.mean), np.abs(after - before))
    return bool((moved > DRIFT * np.maximum(before, after) + 1e-6 * np.abs(old.mean)).any())
