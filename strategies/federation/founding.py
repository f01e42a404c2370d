"""The start of a run: waiting for its founders, and checking that it can begin or go on."""

import logging
import math
import time
from pathlib import Path

from fedsift import protocol
from fedsift.config.settings import Config, Settings, listed
from fedsift.data.checks import NO_LABELS
from fedsift.errors import RunError, UserError
from fedsift.models.designs import check_encoder
from fedsift.schema import agreement, codings
from fedsift.scores.sheet import ScoreSheet
from fedsift.storage.checkpoint import Checkpoint, Sums
from fedsift.values import Profile, Terms
from strategies import effects
from strategies.aggregation import aggregator_for
from strategies.exchange.link import Link, wait_until
from strategies.hooks import Hooks
from strategies.method import method_of

log = logging.getLogger("fedsift")

SETTLE_SECONDS = 10.0
"""With no number of sites to wait for, the run starts when none has arrived for this long."""
GRACE_SECONDS = 120.0
"""How long a run waits for the last absent sites, if the deadline is no shorter."""
_MAY_CHANGE = {
    *("rounds", "resume", "out", "data", "sites"),
    *("wait", "deadline", "quorum", "tracker", "accept"),
}


def await_founders(settings: Settings, link: Link, request: protocol.Describe) -> list[Profile]:
    last_arrival = time.monotonic()
    wanted = 0 if settings.sites == "auto" else settings.sites

    def are_complete() -> bool:
        nonlocal last_arrival, wanted
        if link.meet(request, settings.wait):
            last_arrival = time.monotonic()
        simulated = max((site.simulated_sites for site in link.profiles.values()), default=0)
        if simulated and wanted not in (0, simulated):
            raise UserError(
                f"Setting 'sites' is {wanted}, but the data has {simulated}. Use 'auto'."
            )
        wanted = wanted or simulated
        quiet_for = time.monotonic() - last_arrival
        if link.hopeless:
            return True
        if not wanted:
            return bool(link.online()) and quiet_for > SETTLE_SECONDS
        excused = len(link.refused) if quiet_for > GRACE_SECONDS else 0  # they may yet mend that
        return len(link.online()) + excused >= wanted

    wait_until(are_complete, settings.wait)
    if len(link.online()) < max(1, math.ceil(settings.quorum * wanted)):
        give_up_if_hopeless(link)
        refusals = "".join(f"\n  {site!r}: {cause}" for site, cause in [*link.refused.items()][:5])
        raise RunError(
            f"Only {len(link.online())} of {wanted or 'the'} sites came in {settings.wait:g} s."
            f" Start them, or raise 'wait'.{refusals}"
        )
    return [link.profiles[name] for name in sorted(link.online())]


def give_up_if_hopeless(link: Link) -> None:
    if link.hopeless:
        raise RunError(
            f"{len(link.hopeless)} sites could not start. The first: {link.hopeless[0]}."
        )


def first_state(strategy: Hooks, request: protocol.Describe, founders: list[Profile]) -> Checkpoint:
    """The state of a run with these founders. Raises UserError if they cannot have one."""
    terms = request.terms
    is_deployed = not any(site.simulated_sites for site in founders)
    if is_deployed:
        check_classes_listed(terms)
    able = {site.name: site.min_sites for site in founders if site.contributes}
    if terms.privacy and not able:
        raise UserError("No site can add to the sums: none has labels and enough epsilon left.")
    if not any(site.contributes and site.classes for site in founders):
        raise UserError(f"The run cannot start: {NO_LABELS}")
    aggregator_for(terms.privacy).check(able)

    shapes = {site.name: site.modalities for site in founders}
    classes = {site.name: site.classes for site in founders}
    conflicts = agreement.conflicts(shapes, classes)
    if is_deployed and not conflicts:  # simulated sites were checked with their samples at hand
        conflicts = codings.objections(classes, listed(strategy.settings.accept))
    if conflicts:
        raise UserError("\n".join(conflicts))
    schema = method_of(terms).schema(founders)
    ScoreSheet(schema, terms)  # it refuses an unknown subgroup or event
    if terms.effects:
        effects.table_in(schema, terms)
    check_encoder(terms.training, schema)
    expected = max(site.simulated_sites for site in founders) or strategy.settings.sites
    complete = expected != "auto" and len(founders) >= expected
    strategy.check({site.name: list(site.modalities) for site in founders}, complete)

    counts = f"{len(founders)} sites, {terms.reading.task or f'{len(schema.classes)} classes'}"
    log.info("%s: %s, with %s.", strategy.name, counts, ", ".join(schema.modalities))
    sums = Sums(sites=len(able))
    return Checkpoint(
        run=request.run, config=strategy.config(), terms=terms, schema_=schema, sums=sums
    )


def check_classes_listed(terms: Terms) -> None:
    """Refuse a deployed study with noise that does not list its classes."""
    if terms.privacy and terms.noised and not terms.privacy.classes:
        raise UserError(
            "Under epsilon no site names its classes, since one sample could give a name away."
            " List them in the study: classes='benign, malignant'."
        )


def check_unchanged(before: Config, config: Config, out: Path) -> None:
    """Refuse to go on in `out` with other settings than it began with."""
    changes = [
        f"'{key}' was {value!r} and is now {config.get(key)!r}"
        for key, value in before.items()
        if key not in _MAY_CHANGE and config.get(key) != value
    ]
    if changes:
        raise UserError(
            f"The run in {out} cannot go on: {'; '.join(changes)}."
            " Set it back, or choose another --out."
        )
