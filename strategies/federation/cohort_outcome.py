"""What a cohort's run comes to, for the outputs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

from fedsift.common import files
from fedsift.common.words import counted
from fedsift.models.inputs import no_inputs
from fedsift.models.model import Model, Origin
from fedsift.storage import records
from fedsift.storage.checkpoint import Member
from fedsift.storage.site import Scorecard
from fedsift.values import FinalScores
from strategies import effects
from strategies.exchange.link import left_out
from strategies.federation.outputs import Outcome
from strategies.parts import groups
from strategies.recipe import recipe_of
from strategies.rounds.enrolment import pools_of
from strategies.rounds.notes import notes, twins
from strategies.rounds.session import Session
from strategies.statistic import Phase


def outcome_of(session: Session, scores: Mapping[str, FinalScores]) -> Outcome:
    state, link = session.state, session.link
    profiles = {name: member.profile for name, member in sorted(state.members.items())}
    members = {name: part.members for name, part in state.parts.items()}
    privacy_details = {}
    if session.terms.privacy:
        cards = _scorecards(session)
        profiles |= {name: profiles[name].but(**card.counts) for name, card in cards.items()}
        scores = {name: card.scores for name, card in cards.items()}
        summed = "shared model" if session.terms.noised else "secure sum"
        privacy_details = {
            "contributors": len(_contributors(session)),
            "scores_from": "sites' stores" if cards else summed,
        }
        members = {
            name: {site: 0 for site, profile in profiles.items() if name in profile.modalities}
            for name in state.schema_.modalities
        }
    return Outcome(
        strategy=session.strategy.name,
        seed=session.settings.seed,
        rounds=state.round,
        schema=session.totals.schema,
        profiles=profiles,
        scores=scores,
        traffic=session.journal.traffic,
        groups={name: groups(sites) for name, sites in members.items()},
        notes=list(_notes(session)),
        left_out=left_out(link.roll, link.refused, state.members),
        reported=session.totals.report(),
        terms=session.terms,
        effects=effects.fitted(session.totals),
        class_counts={name: _class_counts(member) for name, member in state.members.items()},
        rho=session.aggregator.rho,
        privacy_details=privacy_details,
    )


def shared_model_of(session: Session) -> Model | None:
    """The model that belongs to no site, with each part's largest group's encoder.

    There is none if sites share nothing, or keep some layers to themselves.
    """
    state, terms, totals = session.state, session.terms, session.totals
    if terms.plan.upload == "never" or recipe_of(terms).overrides("private_layers"):
        return None
    weights = {}
    for name, part in state.parts.items():
        sizes = Counter(part.members.values())
        weights[name] = part.encoders[max(sizes, key=sizes.__getitem__, default=0)].weights
    origin = Origin(
        terms=terms,
        round=state.round,
        weights=weights,
        hyperparameters=state.hyperparameters | totals.hyperparameters,
    )
    nothing = no_inputs(totals.schema, terms.reading, list(totals.schema.modalities), state.scales)
    model = session.method.shared_model(nothing, origin, pools_of(session), totals)
    if model:
        model.origin.effects = effects.fitted(totals)
    return model


def _class_counts(member: Member) -> dict[int, int]:
    """The training samples of each class, as far as the site's signatures tell."""
    signatures = [sent.signature for sent in member.contributions.values() if sent.signature]
    fullest = max(signatures, key=lambda signature: sum(signature.counts), default=None)
    return dict(zip(fullest.classes, fullest.counts, strict=True)) if fullest else {}


def _scorecards(session: Session) -> dict[str, Scorecard]:
    """What simulated sites have left in their stores, which lie in the output folder."""
    cards = {}
    for name in session.state.served:
        if session.state.members[name].profile.simulated_sites:
            path = session.journal.out / "sites" / files.folder_name(name) / "scorecard"
            with suppress(OSError, files.DamagedError):
                cards[name] = records.load(path, Scorecard)
    return cards


def _contributors(session: Session) -> list[str]:
    """The sites in the last statistic that the model rests on."""
    if session.terms.validated:
        return session.state.sums.counted[-1]
    phases = [statistic.phase for statistic in session.totals.statistics]
    return session.state.sums.counted[phases.count(Phase.BEFORE_MODEL) - 1]


def _untrained(session: Session) -> Iterator[str]:
    """The encoders that no round has moved. Weighted fusion does well without them."""
    state, plan = session.state, session.terms.plan
    if not state.round or plan.upload == "never" or plan.fusion == "weighted":
        return
    for name, part in state.parts.items():
        waiting = sum(not part.encoders[group].version for group in part.members.values())
        if waiting:
            yield (
                f"the encoder of {name!r} is untrained at {waiting} of"
                f" {counted(len(part.members), 'site')}: no round has taken an update for it"
            )


def _notes(session: Session) -> Iterator[tuple[str, str]]:
    state = session.state
    for note in [*session.method.notes(session.totals), *state.notes, *_untrained(session)]:
        yield "(all)", note
    yield from twins({name: member.profile for name, member in state.members.items()})
    for name, member in sorted(state.members.items()):
        for note in [*notes(member.profile, state.schema_, session.method), *member.notes]:
            yield name, note
        if not session.terms.privacy:
            continue
        if name not in state.served:
            yield name, "it was away, and gets its model if the run is resumed"
        elif name not in _contributors(session):
            cause = "came late, has no labels, or has too little epsilon left"
            if member.profile.contributes:
                cause = "dropped out, or asks for more peers"
            yield name, f"it has the model, but is not in the sums: it {cause}"
