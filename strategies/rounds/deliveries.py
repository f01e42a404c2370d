"""Keeping each site's encoders up to date, as far as its budget allows."""

import math

from fedsift.protocol import Delivery, Parcel, Step
from fedsift.storage.checkpoint import Checkpoint, GroupWeights, PartState

_LIST_BYTES = 16
_PARCEL_BYTES = 10
"""What a message grows by when its lists are no longer empty."""


def wanted(state: Checkpoint, site: str) -> list[tuple[str, int]]:
    """The (part, group) encoders that a site should hold."""
    candidates = state.terms.training.candidates
    encoders = []
    for name, part in state.parts.items():
        if site in part.members:
            groups = range(candidates) if candidates > 1 else [part.members[site]]
            encoders += [(name, group) for group in groups]
    return encoders


def add_to(step: Step, state: Checkpoint, site: str, room: float) -> None:
    """Add what the site is missing, as far as `room` bytes allow, the longest unused first."""
    member = state.members[site]
    limited = room < math.inf  # packing a large encoder only to measure it is slow
    if limited:
        room -= len(step.pack()) + _LIST_BYTES

    for name, group in sorted(wanted(state, site), key=lambda key: member.last_used.get(key[0], 0)):
        version = member.held.get(name, {}).get(str(group))
        if delivery := _delivery(state.parts[name].encoders[group], name, group, version):
            size = len(delivery.pack()) if limited else 0
            if size <= room:
                step.deliveries.append(delivery)
                room -= size
    for parcel in _lacking_parcels(state, site):
        size = len(parcel.pack()) + _PARCEL_BYTES if limited else 0
        if size <= room:
            step.parcels.append(parcel)
            room -= size


def current_parts(state: Checkpoint, site: str, step: Step | None = None) -> set[str]:
    """The parts that a site holds in their latest version, once it has taken `step`."""
    step = step or Step(run=state.run)
    coming = {(delivery.part, delivery.group) for delivery in step.deliveries}
    outdated = {parcel.part for parcel in _lacking_parcels(state, site)}
    outdated -= {parcel.part for parcel in step.parcels}
    encoders = wanted(state, site)
    for name, group in encoders:
        version = state.members[site].held.get(name, {}).get(str(group))
        if (name, group) not in coming and version != state.parts[name].encoders[group].version:
            outdated.add(name)
    return {name for name, _ in encoders} - outdated


def acknowledge(state: Checkpoint, site: str, step: Step) -> None:
    """Note that the site has answered, so its store has moved on and holds the deliveries."""
    member = state.members[site]
    member.generation = step.base + 1
    for delivery in step.deliveries:
        if state.terms.training.candidates == 1:
            member.held.pop(delivery.part, None)
        version = state.parts[delivery.part].encoders[delivery.group].version
        member.held.setdefault(delivery.part, {})[str(delivery.group)] = version
    for parcel in step.parcels:
        member.parcels[parcel.part] = _parcel_version(state.parts[parcel.part], site)


def _delivery(encoder: GroupWeights, part: str, group: int, held: int | None) -> Delivery | None:
    """What a site that holds version `held` is missing."""
    if held == encoder.version:
        return None
    if held is not None and encoder.version - held <= len(encoder.steps):
        return Delivery(part=part, group=group, steps=encoder.steps[held - encoder.version :])
    snapshot = encoder.published or encoder.weights
    is_blank = not encoder.version and not any(array.any() for array in snapshot.values())
    return Delivery(part=part, group=group, snapshot={} if is_blank else snapshot)


def _lacking_parcels(state: Checkpoint, site: str) -> list[Parcel]:
    """The strategy's own arrays that the site lacks."""
    parcels = []
    for name, part in state.parts.items():
        if site in part.members:
            group, version = _parcel_version(part, site)
            if version and (group, version) != state.members[site].parcels.get(name):
                parcels.append(Parcel(part=name, arrays=part.encoders[group].arrays))
    return parcels


def _parcel_version(part: PartState, site: str) -> tuple[int, int]:
    group = part.members[site]
    return group, part.encoders[group].arrays_version
