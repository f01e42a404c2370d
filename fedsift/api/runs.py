"""Simulating one study, or several strategies by seeds on identical splits."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from fedsift.api.results import ComparisonResult, RunResult
from fedsift.api.studies import checked, open_study, out_folder
from fedsift.common import files, logs
from fedsift.config.settings import Config, Settings
from fedsift.config.study import Study, overrides
from fedsift.data import checks
from fedsift.data.federation import forget, open_federation, reading_of
from fedsift.deploy.embedded import EmbeddedGrid, run_embedded, simulated_nodes
from fedsift.errors import UserError
from fedsift.maths import metrics
from fedsift.models.alone import Alone
from fedsift.report import comparison, write_report
from fedsift.storage import records
from fedsift.storage.checkpoint import Checkpoint
from fedsift.values import RULES

log = logging.getLogger("fedsift")
_NOTES_SHOWN = 5


def run(folder: Path | None, given: Config) -> RunResult:
    study = checked(open_study(folder, given), given)
    _start_afresh()
    return simulate(study, out_folder(study.config, "run"))


def compare(
    folder: Path | None, given: Config, entries: Mapping[str, Config], seeds: int, link_speed: float
) -> ComparisonResult:
    """Run each entry under each seed. `entries` has each row's title and its own settings."""
    if seeds < 1 or link_speed <= 0 or not entries:
        raise UserError("A comparison needs a strategy, a seed and a link speed above zero.")
    base = open_study(folder, given)
    names = [str(config["strategy"]) for config in entries.values()]
    studies = {entry: checked(base, given | config, names) for entry, config in entries.items()}
    first = next(iter(studies.values())).config
    if first["task"] != "classification" or first["validate"]:
        raise UserError("A comparison is of strategies that train classifiers. Use `fedsift run`.")
    out = out_folder(first, "compare")
    if first["out"] != "auto" and "out" not in given:  # the study's own folder is for its run
        out = out.with_name(f"{out.name}-comparison")
    taken = any((out / name).exists() for name in ("comparison.json", "checkpoint"))
    if taken and not first["resume"]:
        raise UserError(f"{out} already holds runs. Add --resume, or choose another --out.")

    _start_afresh()
    runs: dict[str, list[str]] = {entry: [] for entry in entries}
    pooled: dict[str, float | None] = {}
    for number in range(int(first["seed"]), int(first["seed"]) + seeds):
        pooled[str(number)] = pooled_accuracy(Settings.of(first | {"seed": number}))
        for entry, study in studies.items():
            log.info("\n%s, seed %d", entry, number)
            place = f"{files.folder_name(entry)}/seed-{number}"
            study.config["seed"] = number
            simulate(study, out / place)
            runs[entry].append(place)
            about = {
                "format": files.FORMAT,
                "link_speed": link_speed,
                "runs": runs,
                "pooled": pooled,
            }
            files.write(out / "comparison.json", json.dumps(about, indent=1))
            files.write(out / "comparison.csv", files.csv_text(comparison.read(out).spreadsheet()))
            write_report(out)
    return ComparisonResult(out.absolute())


def pooled_accuracy(settings: Settings) -> float | None:
    """The accuracy of the learner behind `alone`, with all training samples in one place."""
    sites, problems = open_federation(settings).check()
    checks.refuse(problems)
    training = [site.take(site.train_rows) for site in sites.values() if len(site.train_rows)]
    tests = [site.take(site.test_rows) for site in sites.values() if len(site.test_rows)]
    if not training or not tests:
        return None
    classes = sorted({label for site in sites.values() for label in site.classes})
    multi_label = any(site.multi_label for site in sites.values())
    uniform = settings.prior == "uniform"
    learner = Alone(training, classes, multi_label, reading_of(settings), uniform)
    right = 0
    for test in tests:
        decisions = learner.decide(learner.probabilities(test))
        right += metrics.hits(test.targets(classes), decisions).sum()
    return float(right / sum(map(len, tests)))


def entry_of(text: str) -> Config:
    """The settings in `NAME[,KEY=VALUE...]`."""
    name, *pairs = text.split(",")
    return {"strategy": name} | overrides(pairs)


def simulate(study: Study, out: Path) -> RunResult:
    """Check the data, then run the study."""
    config = study.config | {"out": str(out)}
    settings, rules = Settings.of(config), RULES
    if settings.resume and (out / "checkpoint").exists():
        rules = records.load(out / "checkpoint", Checkpoint).terms.reading.rules
    _, problems = open_federation(settings, rules).check()
    checks.refuse(problems)
    notes = checks.condensed(sorted(problems, key=lambda note: not note.doubt))
    for line in notes[:_NOTES_SHOWN]:
        log.info("Note: %s", line)
    if len(notes) > _NOTES_SHOWN:
        log.info("There are more notes; `fedsift check` lists them.")
    run_embedded(config, EmbeddedGrid(simulated_nodes(config, study.client_app)), study.server_app)
    return RunResult(out.absolute())


def _start_afresh() -> None:
    """A notebook's user may have changed the files since the last run."""
    forget()
    logs.to_stderr()
