"""Bringing sites into a run: the founders together, and late joiners as they come."""

import logging
from collections.abc import Iterable

import numpy as np

from fedsift import limits, protocol
from fedsift.common.records import Array, Weights
from fedsift.common.seeds import generator
from fedsift.config.policy import budget_of
from fedsift.errors import RunError, UserError
from fedsift.models.encoders import is_head, parts_of
from fedsift.models.head import Head
from fedsift.protocol import Description, Signatures
from fedsift.schema import agreement, frame
from strategies.loop import budget
from strategies.loop.notes import notes
from strategies.loop.placing import cohort_of, place
from strategies.loop.session import Session
from strategies.loop.state import GroupWeights, Member, Part
from strategies.maths.grouping import Grouping, one_group
from strategies.recipe import recipe_of

log = logging.getLogger("fedsift")
Groupings = dict[str, tuple[list[str], Grouping]]


def found(session: Session, founders: list[Description]) -> Groupings:
    """Get initial weights and signatures, group the sites, and enrol them."""
    state = session.state
    initial, snapshots = _initial_weights(session, founders)
    least = _least(session, founders, snapshots)
    _check_study_budget(session, least.values())
    replies = _sign(session, founders, least)
    if not any(state.members[site].description.n_train for site in replies):
        raise RunError("No labelled site could be enrolled. The messages above say why.")
    labelled = [r for site, r in replies.items() if state.members[site].description.n_train]
    for name in state.schema_.modalities:
        if moments := [reply.moments[name] for reply in labelled if name in reply.moments]:
            state.scales[name] = frame.pool(moments)

    groupings = {}
    for name, weights in initial.items():
        cohort = cohort_of(session, name, state.members)
        nobody = one_group(0, "No site sent a signature.")
        grouping = session.hooks.group(cohort) if cohort.sites else nobody
        count = int(np.max(grouping.labels, initial=0)) + 1
        state.parts[name] = Part(
            name=name,
            bits=state.plan.bits,
            members={
                site: int(label) for site, label in zip(cohort.sites, grouping.labels, strict=True)
            },
            encoders=[
                GroupWeights(weights=w) for w in (weights if len(weights) > 1 else weights * count)
            ],
            head_starts=grouping.head_starts if state.plan.head_start else [],
        )
        if cohort.sites:
            groupings[name] = (cohort.sites, grouping)
            log.info("%s: %d group%s. %s", name, count, "s" * (count > 1), grouping.reason)
    place(session, list(replies))
    session.hooks.review(state, 0, _enrol(session, list(replies), session.settings.wait))
    return groupings


def admit(session: Session, arrivals: list[str]) -> None:
    """Enrol late joiners without regrouping anyone, and again any member that lost its store."""
    state, link = session.state, session.link
    for name in link.lost_stores & set(state.members):
        member = state.members[name]
        member.generation, member.committed, member.held, member.parcels = 0, 0, {}, {}
    link.lost_stores.clear()
    for name in arrivals:
        site, known = link.descriptions[name], state.members.get(name)
        cause = agreement.misfit(site, state.schema_)
        if known and (site.n_train, site.n_test) != (
            known.description.n_train,
            known.description.n_test,
        ):
            cause = "its data has changed since the run began"
        if cause:
            link.turn_away(name, cause)
        elif known:
            known.budget = site.budget.within(budget_of(session.settings))

    waiting = [link.descriptions[name] for name in sorted(link.online() - set(session.enrolled()))]
    if not waiting:
        return
    snapshots = {
        name: state.plan.candidates * len(GroupWeights(weights=part.encoders[0].weights).pack())
        for name, part in state.parts.items()
    }
    least = _least(session, waiting, snapshots)
    signed = list(_sign(session, waiting, least))
    place(session, signed)
    _enrol(session, signed, session.settings.deadline)
    for name in sorted(set(signed) & set(session.enrolled())):
        log.info("Site %r has joined.", name)


def _initial_weights(
    session: Session, founders: list[Description]
) -> tuple[dict[str, list[Weights]], dict[str, int]]:
    """Each part's candidates, and their size. The coordinator can make a head, but no network."""
    state, plan = session.state, session.state.plan
    parts = parts_of(plan, state.schema_, state.schema_.modalities)
    weights, sizes = {}, {}
    for part in parts:
        if is_head(plan, state.schema_, part):
            head, seed = Head(plan, state.schema_, part), session.settings.seed
            rngs = [generator(seed, "initial", part, index) for index in range(plan.candidates)]
            weights[part] = [recipe_of(plan).shared_layers(head.initial(rng)[part]) for rng in rngs]
            blank = plan.candidates == 1
            sizes[part] = (
                0 if blank else sum(len(GroupWeights(weights=w).pack()) for w in weights[part])
            )
    networks = [part for part in parts if part not in weights]
    if not networks:
        return weights, sizes
    drafted = _draft(session, founders, networks, dict.fromkeys(parts, 0))
    every = weights | drafted.weights
    return {part: every[part] for part in parts}, sizes | drafted.sizes


def _draft(
    session: Session, founders: list[Description], parts: list[str], snapshots: dict[str, int]
) -> protocol.Initial:
    """Ask the site with the most room in its budget, and of equals the first by name."""
    state, wrapping = session.state, session.budgets.collect(parts)
    # The same for every site, so that raising the budget does not change who is asked.
    reserved = wrapping + max(up for up, _ in _least(session, founders, snapshots).values())
    rooms = {
        site.name: budget.room(site.budget.within(budget_of(session.settings)).up, reserved)
        for site in founders
    }
    for name in sorted(rooms, key=lambda name: (-rooms[name], name))[:3]:
        draft = protocol.Draft(
            run=state.run, schema_=state.schema_, plan=state.plan, parts=parts, most=rooms[name]
        )
        largest = {name: rooms[name] + wrapping}
        reply = session.link.ask(
            {name: draft}, protocol.Initial, largest, session.settings.wait
        ).get(name)
        if reply is None or sorted(reply.sizes) != sorted(parts):
            continue
        if sum(reply.sizes.values()) > limits.MESSAGE_BYTES:
            raise UserError(f"The initial weights cannot be sent: {limits.TOO_LARGE_A_MESSAGE}")
        if not reply.weights:
            needed = reserved + sum(reply.sizes.values())
            raise UserError(
                "One site must send the initial weights, and no budget-up allows it."
                f" The least that would do is {needed} bytes."
            )
        if all(len(reply.weights.get(part, [])) == state.plan.candidates for part in parts):
            return reply
    raise RunError("No site could make the initial weights. The messages above say why.")


def _least(
    session: Session, sites: list[Description], snapshots: dict[str, int]
) -> dict[str, tuple[int, int]]:
    everyone = [*sites, *(member.description for member in session.state.members.values())]
    signed = sum(len(site.classes) for site in everyone)
    return {site.name: session.budgets.least(site, snapshots, signed) for site in sites}


def _check_study_budget(session: Session, least: Iterable[tuple[int, int]]) -> None:
    limits = budget_of(session.settings)
    needs = zip(("up", "down"), (limits.up, limits.down), np.max(list(least), axis=0), strict=True)
    if faults := [
        f"Setting 'budget-{way}' is {limit} bytes, which does not cover enrolment and the close."
        f" The least that would do is {needed}."
        for way, limit, needed in needs
        if limit is not None and limit < needed
    ]:
        raise UserError("\n".join(faults))


def _affords(session: Session, site: Description, least: dict[str, tuple[int, int]]) -> bool:
    limits, (up, down) = site.budget.within(budget_of(session.settings)), least[site.name]
    if (limits.up is None or limits.up >= up) and (limits.down is None or limits.down >= down):
        return True
    cause = f"its budget is too small; the least that would do is {up} bytes up and {down} down"
    session.link.turn_away(site.name, cause)
    return False


def _sign(
    session: Session, sites: list[Description], least: dict[str, tuple[int, int]]
) -> dict[str, Signatures]:
    """Sums may take all that a site's budget has beyond its `least`."""
    state, budgets = session.state, session.budgets
    by_name = {site.name: site for site in sites if _affords(session, site, least)}
    largest = {}
    for name, site in by_name.items():
        limit = site.budget.within(budget_of(session.settings)).up
        spare = budget.room(limit, least[name][0] - budgets.least_signatures(site))
        largest[name] = min(budgets.signatures(site), spare)
    request = protocol.Sign(run=state.run, schema_=state.schema_, plan=state.plan)
    replies = session.link.ask(
        {name: request.but(room=room) for name, room in largest.items()},
        Signatures,
        largest,
        session.settings.deadline if state.parts else session.settings.wait,
    )
    for name, reply in list(replies.items()):
        site = by_name[name]
        if not fits(state.schema_, state.plan, site, reply):
            session.link.turn_away(name, "its signature does not fit the schema")
            del replies[name]
        elif name not in state.members:
            limits = site.budget.within(budget_of(session.settings))
            state.members[name] = Member(
                description=site.but(wide={}), budget=limits, **dict(reply)
            )
            for note in notes(state.schema_, state.plan, site):
                log.warning("Note: site %r: %s.", name, note)
    return replies


def fits(held: protocol.Schema, plan: protocol.Plan, site: Description, reply: Signatures) -> bool:
    classes, shapes = held.classes, {name: held.modalities[name] for name in site.modalities}
    if not set(reply.signatures) | set(reply.moments) <= set(shapes):
        return False
    if set(reply.scatters) != (set(reply.signatures) if plan.signature == "sums" else set()):
        return False
    if any(len(scatter.diagonal) != shapes[m].size for m, scatter in reply.scatters.items()):
        return False
    if plan.signature == "none" and reply.signatures:
        return False
    for name, signature in reply.signatures.items():
        rows, width = signature.vectors.shape
        if width != agreement.signature_width(shapes[name], plan):
            return False
        if plan.signature in ("classes", "sums") and not (
            rows == len(signature.classes)
            and max(signature.classes) < len(classes)
            and name in reply.moments
        ):
            return False
    return all(len(moments.mean) == shapes[name].size for name, moments in reply.moments.items())


def _enrol(session: Session, sites: list[str], seconds: float) -> list[Array]:
    """Returns the sites' trials."""
    state, steps = session.state, {}
    for site in sites:
        modalities = state.members[site].description.modalities
        parts = [state.parts[name] for name in modalities if name in state.parts]
        step = session.step(
            protocol.Enrol,
            site,
            state.round,
            scales={name: state.scales[name] for name in modalities if name in state.scales},
            head_starts={p.name: p.head_starts[p.members[site]] for p in parts if p.head_starts},
        )
        steps[site] = session.with_deliveries(step, site, float("inf")).but(parcels=[])
    rooms = {
        site: session.budgets.enrolment_room(site, state.members[site]) - len(step.pack())
        for site, step in steps.items()
    }
    for site, pooled in session.hooks.welcome(state, rooms).items():
        steps[site].pooled = pooled
        for note in state.members[site].notes:
            log.warning("Note: site %r: %s.", site, note)
    replies = session.link.ask(
        steps, protocol.Scores, dict.fromkeys(steps, session.budgets.scores), seconds
    )
    for site, reply in replies.items():
        session.acknowledge(site, steps[site])
        state.members[site].correct = reply.correct
    return [reply.trials for reply in replies.values() if reply.trials is not None]
