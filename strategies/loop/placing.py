"""Putting sites into groups that were made without them."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from fedsift.common.seeds import generator
from fedsift.models.encoders import parts_of
from fedsift.schema.frame import floored, pool
from strategies.loop.hooks import Cohort
from strategies.loop.session import Session
from strategies.loop.state import Part, State


def cohort_of(session: Session, part: str, sites: Iterable[str]) -> Cohort:
    state = session.state
    signed = sorted(site for site in sites if part in state.members[site].signatures)
    return Cohort(
        modality=part,
        sites=signed,
        signatures=[state.members[site].signatures[part] for site in signed],
        scale=state.scales.get(part),
        classes=len(state.schema_.classes),
        rng=generator(session.settings.seed, "group", part),
    )


def place(session: Session, sites: list[str]) -> None:
    """Put each site in its nearest group; with nothing to go by, in the largest."""
    state = session.state
    for name, part in state.parts.items():
        holders = [
            site
            for site in sites
            if site not in part.members
            and name
            in parts_of(state.plan, state.schema_, state.members[site].description.modalities)
        ]
        sizes = Counter(part.members.values())
        placed = dict.fromkeys(holders, max(sorted(sizes), key=sizes.__getitem__, default=0))
        if len(sizes) > 1:
            placed |= _by_mean(state, part, holders)
        if len(sizes) > 1 and any(name in state.members[site].signatures for site in holders):
            cohort = cohort_of(session, name, [*part.members, *holders])
            distances = session.hooks.group(cohort).distances
            groups = np.array([part.members.get(site, -1) for site in cohort.sites])
            signed = [int(group) for group in np.unique(groups[groups >= 0])]
            if distances is not None and signed:
                means = [distances[:, groups == group].mean(axis=1) for group in signed]
                nearest = np.argmin(means, axis=0)
                placed |= {cohort.sites[i]: signed[nearest[i]] for i in np.flatnonzero(groups < 0)}
        part.members |= placed


def _by_mean(state: State, part: Part, sites: list[str]) -> dict[str, int]:
    """For sites without labels: the group whose mean embedding is nearest to theirs."""
    moments = {
        site: m.moments[part.name] for site, m in state.members.items() if part.name in m.moments
    }
    signed = [
        site
        for site in part.members
        if site in moments and part.name in state.members[site].signatures
    ]
    if not signed:
        return {}
    unit = floored(pool([moments[site] for site in signed]).variance)
    centres = {
        group: pool([moments[site] for site in signed if part.members[site] == group]).mean
        for group in sorted({part.members[site] for site in signed})
    }
    return {
        site: min(
            centres, key=lambda group: np.sum((centres[group] - moments[site].mean) ** 2 / unit)
        )
        for site in sites
        if site in moments and not state.members[site].description.n_train
    }
