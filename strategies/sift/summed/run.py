"""A whole run with a secure sum or with noise: the sums in order, and then everyone's model."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedsift import limits, protocol
from fedsift.common import files, words
from fedsift.config.policy import budget_of
from fedsift.config.settings import Config, Settings
from fedsift.data.checks import NO_LABELS
from fedsift.errors import UserError
from fedsift.privacy.masking import willing
from fedsift.report import write_report
from fedsift.report.tracker import Tracker
from fedsift.schema import agreement
from strategies.loop import run as loop
from strategies.loop.hooks import Hooks
from strategies.loop.journal import Journal
from strategies.loop.link import Link
from strategies.loop.results import save_groupings
from strategies.loop.state import Member, State, Summing
from strategies.sift.summed.exact import Exact
from strategies.sift.summed.noisy import Noisy
from strategies.sift.summed.summary import summarise
from strategies.sift.summed.summing import Adder

log = logging.getLogger("fedsift")
CLASSES_NEEDED = (
    "Under epsilon no site names its classes, since one sample could give a name away. List them"
    " in the study: classes='benign, malignant'."
)


def run(hooks: Hooks, settings: Settings, config: Config, grid: Grid, out: Path) -> dict[str, Any]:
    journal = Journal(out, Tracker(settings.tracker, out, config))
    with loop.writing(out), journal.open(settings.resume) as state, closing(journal.tracker):
        describe = loop.describe_of(hooks, settings, state)
        link = Link(grid, journal, describe.run)
        if state:
            loop.check_unchanged(state.config, config, out)
        adder = _adder(
            state or _begin(config, settings, link, describe), settings, link, journal, describe
        )
        _gather(adder)
        course, progress = adder.course, adder.progress
        while len(progress.totals) < len(course.stages):
            if (stage := course.stage) == "scores":
                _serve(adder)
            adder.next_total()
            log.info("The sum of %s has %d sites.", stage, progress.totals[-1].sites)
        _serve(adder)
        summary = summarise(hooks.name, adder)
        sites, hidden = summary["privacy"]["contributors"], words.privacy(summary["privacy"])
        remarks = words.shared_model(hooks.name, sites), hidden
        if model := course.shared_model():
            model.save(out / "model", remarks)
        save_groupings(out, hooks.name, len(adder.state.members), {})
        entry = {"accuracy": summary["accuracy"], "answered": len(progress.served), "close": True}
        journal.write(adder.state, 0, entry)
        journal.tracker.report(describe.run, 1, summary)
        files.write_json(out / "summary.json", summary)
        write_report(out)
        return summary


def _begin(config: Config, settings: Settings, link: Link, describe: protocol.Describe) -> State:
    assert describe.privacy and describe.plan
    privacy, founders = describe.privacy, loop.founders_of(settings, link, describe)
    shapes = {site.name: site.modalities for site in founders}
    if conflicts := agreement.conflicts(shapes, {site.name: site.classes for site in founders}):
        raise UserError("\n".join(conflicts))
    layout = agreement.build(founders, describe.plan)
    if not layout.classes:
        raise UserError(CLASSES_NEEDED if privacy.epsilon and not founders[0].peers else NO_LABELS)
    able = {site.name: site.fewest_sites for site in founders if site.contributes}
    if not able:
        raise UserError("No site can add to the sums: none has labels and enough epsilon left.")
    if privacy.secure_sum and not willing(able):
        raise UserError(
            f"A secure sum of {len(able)} sites would hide too little: their owners ask for"
            f" {max(able.values())}. Only sites with labels and enough epsilon left count."
        )
    if privacy.secure_sum and len(able) > limits.SUMMED_SITES:
        raise UserError(
            f"A secure sum takes up to {limits.SUMMED_SITES} sites, since each pair shares a mask;"
            f" here are {len(able)}. Split the federation, or use epsilon alone."
        )
    names = ", ".join(layout.modalities)
    log.info("sift: %d sites, %d classes, with %s.", len(founders), len(layout.classes), names)
    return State(
        run=describe.run,
        config=config,
        schema_=layout,
        plan=describe.plan,
        rules=protocol.RULES,
        summing=Summing(sites=len(able)),
    )


def _adder(
    state: State, settings: Settings, link: Link, journal: Journal, describe: protocol.Describe
) -> Adder:
    assert describe.privacy and state.summing
    kind = Noisy if describe.privacy.epsilon else Exact
    course = kind(
        state.schema_, state.plan, describe.reading, describe.privacy, state.summing.sites
    )
    course.take(state.summing.totals)
    late = bool(state.members)

    def meet() -> None:
        nonlocal late
        link.meet(describe, settings.deadline)
        loop.check_erasures(link.roll, state, journal.out)
        for name in sorted(link.online() - set(state.members)):
            site = link.descriptions[name]
            if cause := agreement.misfit(site, state.schema_):
                link.turn_away(name, cause)
                continue
            site = site.but(contributes=site.contributes and not late)
            budget = site.budget.within(budget_of(settings))
            state.members[name] = Member(description=site, budget=budget)
        late = True

    return Adder(state, course, settings, link, journal, meet)


def _gather(adder: Adder) -> None:
    """For a short while, wait for all who have no model yet."""

    def present() -> bool:
        adder.meet()
        away = {*adder.state.members} - {*adder.progress.served, *adder.link.roll.revoked}
        return away <= adder.link.online() or bool(adder.link.hopeless)

    loop.wait_until(present, min(adder.settings.deadline, loop.GRACE_SECONDS))
    adder.journal.save(adder.state)


def _serve(adder: Adder) -> None:
    adder.meet()
    served = adder.progress.served
    waiting = adder.link.online() - set(served)
    served += adder.ask(
        waiting, lambda site: protocol.Conclude(**adder.briefing(site)), protocol.Ready, 0, 0
    )
    adder.journal.save(adder.state)
