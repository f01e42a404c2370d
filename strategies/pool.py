"""What the coordinator makes of sites' contributions to one modality, and gives back to each."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedsift.schema.frame import floored
from fedsift.values import Contribution, Moments, Prior

_WRAPPING = 16
"""Bytes around a prior in a message, beside its modality's name."""


class Pool:
    """Running totals of contributions, by group. As it stands here, it keeps and gives nothing."""

    @property
    def group_sizes(self) -> dict[int, float]:
        """The samples in each group that has any."""
        return {}

    def add(self, contribution: Contribution, group: int) -> None:
        pass

    def remove(self, contribution: Contribution, group: int) -> None:
        pass

    def nearest_group(self, contribution: Contribution, scale: Moments) -> int:
        """The group that a contribution with a signature is most like."""
        return 0

    def prior(
        self, contribution: Contribution, group: int, share: float, room: float
    ) -> Prior | None:
        """What a member is given. It should take `share` bytes, and must fit into `room`."""
        return None


class Seat(NamedTuple):
    """A site's place in one modality's pool."""

    pool: Pool
    contribution: Contribution
    group: int


def priors(seats: Mapping[str, Seat], room: float) -> dict[str, Prior]:
    """A site's priors. Its room is shared evenly, and what one modality leaves goes to the next."""
    given = {}
    for done, (name, seat) in enumerate(sorted(seats.items())):
        wrapping = len(name.encode()) + _WRAPPING
        share = room / (len(seats) - done)
        prior = seat.pool.prior(seat.contribution, seat.group, share - wrapping, room - wrapping)
        if prior:
            given[name] = prior
            room -= len(prior.pack()) + wrapping
    return given


def nearest_by_mean(site: Moments, groups: Mapping[int, Moments], scale: Moments) -> int:
    """For a site without labels: the group whose mean embedding is nearest to its own."""
    variances = floored(scale.variance)
    return min(groups, key=lambda group: np.sum((groups[group].mean - site.mean) ** 2 / variances))
