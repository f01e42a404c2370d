"""Bringing sites into a run: the founders together, and late joiners as they come.

Where all is summed, as under a secure sum or noise, there are no contributions, groups or encoders,
and a site is enrolled with the totals alone.
"""

import logging
import math
from collections.abc import Iterable, Mapping

from fedsift import protocol
from fedsift.common.records import Array
from fedsift.config.policy import budget_of
from fedsift.errors import RunError, UserError
from fedsift.schema import agreement
from fedsift.storage.checkpoint import Member
from fedsift.values import Contribution
from strategies.exchange import checks
from strategies.pool import Pool, Seat, priors
from strategies.rounds import deliveries, drafting, placing
from strategies.rounds.budgets import room
from strategies.rounds.notes import notes
from strategies.rounds.placing import Groupings
from strategies.rounds.session import Session

log = logging.getLogger("fedsift")

Needs = dict[str, tuple[int, int]]
"""For each site, the least budget up and down that lets it take part."""


def admit(session: Session, arrivals: Iterable[str]) -> None:
    """Make members of the connected sites that fit the schema, and turn the others away."""
    state, link = session.state, session.link
    for name in link.lost_stores & set(state.members):
        member = state.members[name]
        member.generation = member.committed = member.totals_held = 0
        member.held, member.parcels = {}, {}
    link.lost_stores.clear()

    for name in arrivals:
        profile = link.profiles[name]
        cause = agreement.misfit(profile, state.schema_)
        if name in state.members:
            member = state.members[name]
            member.budget = profile.budget.within(budget_of(session.settings))
            if (profile.n_train, profile.n_test) != (member.profile.n_train, member.profile.n_test):
                cause = "its data has changed since the run began"
        if cause:
            link.turn_away(name, cause)

    late = bool(state.members)
    for name in sorted(link.online() - set(state.members)):
        # A late joiner's part in a statistic would be the difference of two totals.
        profile = link.profiles[name]
        profile = profile.but(wide={}, contributes=profile.contributes and not late)
        budget = profile.budget.within(budget_of(session.settings))
        state.members[name] = Member(profile=profile, budget=budget)


def enrol_founders(session: Session) -> Groupings:
    """Get initial weights and contributions, group the sites, and enrol them."""
    state, settings = session.state, session.settings
    seconds = settings.deadline if state.sums.totals else settings.wait  # to embed takes longer
    founders = sorted(session.link.online())
    groupings = {}
    if session.terms.is_summed:
        signed = _sign(session, _needs(session, founders, {}), seconds)
    else:
        drafts = drafting.initial_weights(session, founders)
        needs = _needs(session, founders, drafts.sizes)
        _check_study_budget(session, needs)
        signed = _sign(session, needs, seconds)
        if not any(state.members[site].profile.n_train for site in signed):
            raise RunError("No labelled site could be enrolled. The messages above say why.")
        groupings = placing.make_groups(session, drafts.weights)
        placing.place(session, signed)
    trials = _enrol(session, signed, seconds)
    state.hyperparameters = session.method.tune(trials)
    session.method.review(state, 0, trials)
    return groupings


def enrol_waiting(session: Session) -> None:
    """Enrol late joiners without regrouping anyone, and again any member that lost its store."""
    waiting = sorted(session.link.online() - set(session.enrolled()))
    if not waiting:
        return
    snapshots = {
        name: session.terms.training.candidates * drafting.snapshot_size(part.encoders[0].weights)
        for name, part in session.state.parts.items()
    }
    signed = _sign(session, _needs(session, waiting, snapshots), session.settings.deadline)
    placing.place(session, signed)
    _enrol(session, signed, session.settings.deadline)
    for name in sorted(set(signed) & set(session.enrolled())):
        log.info("Site %r has joined.", name)


def pools_of(session: Session) -> dict[str, Pool]:
    """Each modality's pool, with every member's contribution in it."""
    state = session.state
    pools = {
        name: session.method.pool(state.schema_, state.scales.get(name))
        for name in state.schema_.modalities
    }
    for site, member in sorted(state.members.items()):
        for name, contribution in member.contributions.items():
            pools[name].add(contribution, _group_of(session, site, name))
    return pools


def _group_of(session: Session, site: str, modality: str) -> int:
    part = session.state.parts.get(modality)
    return part.members[site] if part else 0


def _needs(session: Session, sites: list[str], snapshots: Mapping[str, int]) -> Needs:
    return {site: session.budgets.least(session.link.profiles[site], snapshots) for site in sites}


def _check_study_budget(session: Session, needs: Needs) -> None:
    budget = budget_of(session.settings)
    faults = []
    for index, (direction, limit) in enumerate([("up", budget.up), ("down", budget.down)]):
        needed = max((need[index] for need in needs.values()), default=0)
        if limit is not None and limit < needed:
            faults.append(
                f"Setting 'budget-{direction}' is {limit} bytes, which does not cover enrolment"
                f" and the close. The least that would do is {needed}."
            )
    if faults:
        raise UserError("\n".join(faults))


def _sign(session: Session, needs: Needs, seconds: float) -> list[str]:
    """Get the contributions of the sites that can afford to take part, and return who sent any."""
    state = session.state
    able = [site for site, need in needs.items() if _affords(session, site, *need)]
    if session.terms.is_summed:
        return able

    requests = {site: _sign_request(session, site, needs[site][0]) for site in able}
    rooms = {site: request.room for site, request in requests.items()}
    signed = []
    for site, reply in session.link.ask(requests, protocol.Signatures, rooms, seconds).items():
        member = state.members[site]
        if not checks.contributions_fit(
            reply.contributions, member.profile, state.schema_, session.method
        ):
            session.link.turn_away(site, "its signature does not fit the schema")
            continue
        signed.append(site)
        if not placing.is_placed(state, site):
            member.contributions = reply.contributions
            for note in notes(member.profile, state.schema_, session.method):
                log.warning("Note: site %r: %s.", site, note)

    for site in needs.keys() - signed:
        if not placing.is_placed(state, site):
            del state.members[site]
    _set_doubted_apart(session, [site for site in signed if not placing.is_placed(state, site)])
    return signed


def _set_doubted_apart(session: Session, newcomers: list[str]) -> None:
    """Keep only the means of a newcomer whose labels disagree, as of a site that has none."""
    members = session.state.members
    if not newcomers:
        return
    contributions = {site: member.contributions for site, member in members.items()}
    doubts = session.method.doubts(contributions, session.state.schema_)
    for site in newcomers:
        member = members[site]
        member.doubted, member.notes = site in doubts, [doubts[site]] if site in doubts else []
        if member.doubted:
            member.contributions = {
                name: Contribution(moments=sent.moments)
                for name, sent in contributions[site].items()
            }


def _affords(session: Session, site: str, up: int, down: int) -> bool:
    budget = session.state.members[site].budget
    if (budget.up is None or budget.up >= up) and (budget.down is None or budget.down >= down):
        return True
    cause = f"its budget is too small; the least that would do is {up} bytes up and {down} down"
    session.link.turn_away(site, cause)
    return False


def _sign_request(session: Session, site: str, least_up: int) -> protocol.Sign:
    """Contributions may take all that the site's budget has beyond its other needs."""
    member, sizes = session.state.members[site], session.budgets.sizes
    spare = room(member.budget.up, least_up - sizes.least_signatures(member.profile))
    return protocol.Sign(
        run=session.state.run,
        schema_=session.state.schema_,
        modalities=list(member.profile.modalities),
        room=min(sizes.signatures(member.profile), spare),
    )


def _enrol(session: Session, sites: list[str], seconds: float) -> list[Array]:
    """Have these sites fit their first models, and return their trials."""
    state, pools = session.state, pools_of(session)
    steps = {site: _enrol_request(session, site, pools) for site in sites}
    largest = dict.fromkeys(steps, session.budgets.sizes.scores)
    replies = session.link.ask(steps, protocol.Scores, largest, seconds)
    for site, reply in replies.items():
        deliveries.acknowledge(state, site, steps[site])
        state.members[site].totals_held = steps[site].first + len(steps[site].totals)
        state.members[site].correct = reply.correct
    return session.trusted_trials(replies)


def _enrol_request(session: Session, site: str, pools: Mapping[str, Pool]) -> protocol.Enrol:
    state, member = session.state, session.state.members[site]
    modalities = member.profile.modalities
    step = session.step(
        protocol.Enrol,
        site,
        state.round,
        **session.briefing(site),
        counted=[stage for stage, sites in enumerate(state.sums.counted) if site in sites],
        scales={name: state.scales[name] for name in modalities if name in state.scales},
    )
    deliveries.add_to(step, state, site, math.inf)
    step.parcels = []  # the budget has reserved no room for them, and the next offer brings them
    down = session.budgets.before_close(site)[1]
    if not session.terms.is_summed and 2 * len(step.pack()) > down:
        step.totals = []  # priors come first

    seats = {
        name: Seat(
            pools[name],
            member.contributions.get(name, Contribution()),
            _group_of(session, site, name),
        )
        for name in modalities
    }
    step.priors = priors(seats, down - len(step.pack()))
    if not step.priors and len(state.members) > 1:
        member.notes = list(dict.fromkeys(member.notes + session.method.notes_without_priors()))
    for note in member.notes:
        log.warning("Note: site %r: %s.", site, note)
    return step
