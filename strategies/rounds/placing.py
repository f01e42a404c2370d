"""Putting sites into groups: the founders by the strategy, and the others into the nearest."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from fedsift.common.records import Weights
from fedsift.common.seeds import generator
from fedsift.common.words import counted
from fedsift.schema import frame
from fedsift.storage.checkpoint import Checkpoint, GroupWeights, PartState
from fedsift.values import Contribution
from strategies.hooks import Cohort
from strategies.maths.grouping import Grouping, one_group
from strategies.pool import nearest_by_mean
from strategies.rounds.session import Session

log = logging.getLogger("fedsift")

Groupings = dict[str, tuple[list[str], Grouping]]
"""For each modality, the sites that signed it and how they were grouped."""


def make_groups(session: Session, initial: Mapping[str, list[Weights]]) -> Groupings:
    """Pool the founders' scales, have the strategy group them, and give each group an encoder."""
    state = session.state
    for name in state.schema_.modalities:
        labelled = [
            site for site, member in sorted(state.members.items()) if member.profile.n_train
        ]
        contributions = _contributions(state, name, labelled).values()
        if moments := [sent.moments for sent in contributions if sent.moments]:
            state.scales[name] = frame.pool(moments)

    groupings = {}
    state.notes = []
    for name, candidates in initial.items():
        cohort = _cohort(session, name, state.members)
        grouping = session.strategy.group(cohort) if cohort.sites else one_group(0, "")
        count = int(np.max(grouping.labels, initial=0)) + 1
        weights = candidates if len(candidates) > 1 else candidates * count
        state.parts[name] = PartState(
            members=dict(zip(cohort.sites, map(int, grouping.labels), strict=True)),
            encoders=[GroupWeights(weights=arrays) for arrays in weights],
        )
        if cohort.sites:
            groupings[name] = cohort.sites, grouping
            log.info("%s: %s. %s", name, counted(count, "group"), grouping.reason)
        if note := _note_on(session, cohort, grouping):
            log.warning("Note: %s.", note)
            state.notes.append(note)
    return groupings


def _note_on(session: Session, cohort: Cohort, grouping: Grouping) -> str:
    """What kept a modality's groups from being as the option `k` asks, if anything did."""
    state, name, signed = session.state, cohort.modality, len(cohort.sites)
    k = state.config.get(f"{session.strategy.name}.k", 1)
    holders = sum(name in member.profile.modalities for member in state.members.values())
    if state.terms.plan.signature == "none" or k == 1:
        return ""
    if signed == holders:
        return f"{name!r}: {grouping.unmet}" if grouping.unmet else ""
    if signed > 1 and not grouping.unmet:
        return ""
    fewest = state.terms.reading.fewest(state.schema_.modalities[name].kind)
    outcome = grouping.unmet or f"all share one group, in spite of k={k}"
    return (
        f"{name!r}: {outcome}. Only {signed} of its {counted(holders, 'site')} sent a signature,"
        f" which takes min-class-size={fewest} labelled samples of a"
        " class, and a modality that is not private"
    )


def is_placed(state: Checkpoint, site: str) -> bool:
    return any(site in part.members for part in state.parts.values())


def place(session: Session, sites: list[str]) -> None:
    """Put each site in its nearest group; with nothing to go by, in the largest."""
    state = session.state
    parts_held = {site: session.budgets.parts(state.members[site].profile) for site in sites}
    for name, part in state.parts.items():
        new = [site for site in sites if site not in part.members and name in parts_held[site]]
        sizes = Counter(part.members.values())
        placed = dict.fromkeys(new, max(sorted(sizes), key=sizes.__getitem__, default=0))
        if len(sizes) > 1:
            placed |= _by_mean(state, name, new)
            placed |= _by_signature(session, name, new)
        part.members |= placed


def _by_signature(session: Session, name: str, sites: list[str]) -> dict[str, int]:
    """For sites that signed: the group that is nearest on average, by the strategy's distances."""
    members = session.state.parts[name].members
    cohort = _cohort(session, name, [*members, *sites])
    groups = np.array([members.get(site, -1) for site in cohort.sites], int)
    known = np.unique(groups[groups >= 0])
    if not (groups < 0).any() or not len(known):
        return {}
    distances = session.strategy.group(cohort).distances
    if distances is None:
        return {}
    nearest = np.argmin([distances[:, groups == group].mean(axis=1) for group in known], axis=0)
    return {cohort.sites[row]: int(known[nearest[row]]) for row in np.flatnonzero(groups < 0)}


def _by_mean(state: Checkpoint, name: str, sites: list[str]) -> dict[str, int]:
    """For sites without labels: the group whose mean embedding is nearest to theirs."""
    members = state.parts[name].members
    signed = {
        site: sent.moments
        for site, sent in _contributions(state, name, members).items()
        if sent.signature and sent.moments
    }
    if not signed:
        return {}
    scale = frame.pool(list(signed.values()))
    centres = {
        group: frame.pool([moments for site, moments in signed.items() if members[site] == group])
        for group in sorted({members[site] for site in signed})
    }
    return {
        site: nearest_by_mean(sent.moments, centres, scale)
        for site, sent in _contributions(state, name, sites).items()
        if sent.moments and not state.members[site].profile.n_train
    }


def _contributions(state: Checkpoint, name: str, sites: Iterable[str]) -> dict[str, Contribution]:
    return {site: state.members[site].contributions.get(name, Contribution()) for site in sites}


def _cohort(session: Session, name: str, sites: Iterable[str]) -> Cohort:
    state = session.state
    contributions = _contributions(state, name, sorted(sites))
    signatures = {site: sent.signature for site, sent in contributions.items() if sent.signature}
    return Cohort(
        modality=name,
        sites=list(signatures),
        signatures=list(signatures.values()),
        scale=state.scales.get(name),
        classes=len(state.schema_.classes),
        rng=generator(session.settings.seed, "group", name),
    )
