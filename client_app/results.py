"""What a site tells its owner: what it sent, and what it gained."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from client_app import visits
from client_app.fitting import Fitting
from client_app.home import Home
from client_app.local_data import LocalData
from client_app.sent_log import SentLog
from fedsift import protocol
from fedsift.common import files, words
from fedsift.common.words import counted, printable, size, some
from fedsift.data.samples import Samples
from fedsift.maths import metrics
from fedsift.models.model import Model
from fedsift.report import write_site_report
from fedsift.report.site import data_words, site_answer
from fedsift.storage import records
from fedsift.storage.models import write_card
from fedsift.storage.site import Scorecard
from fedsift.storage.store import Store
from fedsift.values import FinalScores, Schema, Terms
from strategies.scores import gain_interval

log = logging.getLogger("fedsift")


def say_sent(reply: protocol.Reply, length: int, terms: Terms) -> None:
    what = _hidden_in_words(reply, terms) if terms.privacy else _in_words(reply)
    if what:
        log.info("Sent %s: %s.", size(length), printable(what))


def save(
    home: Home,
    store: Store,
    fitting: Fitting,
    sent: SentLog,
    common: Schema,
    model: Model,
    scores: FinalScores,
    held_back: int,
) -> None:
    """Write the site's results, its report and its model's card. `common` is the run's schema."""
    data, terms = fitting.data, fitting.learner.terms
    samples = data.samples
    counts = {
        "n_train": len(samples.train_rows),
        "n_test": len(samples.test_rows),
        "n_unlabelled": len(samples.unlabelled_rows),
    }
    results = {"name": home.name, "time": files.now(), **counts, **_entries(samples, model, scores)}
    results |= {"task": terms.reading.task or "classification", **fitting.sheet.entries(scores)}
    results["bytes_up"], results["bytes_down"] = sent.spent()
    results["notes"] = list(_notes(data, common, model))
    if held_back:
        note = f"it holds back {counted(held_back, 'sample')} until about ten have changed"
        results["notes"].append(f"{note}. Its own model has them" if terms.standing else note)
    if terms.standing:
        results["visits"] = visits.latest(store).count

    hiding = "It was made with no noise and no secure sum."
    if terms.privacy:
        unit = "sample" if samples.groups is None else "group"
        privacy = results["privacy"] = terms.privacy.model_dump(exclude={"classes"}) | {
            "unit": unit
        }
        hiding = f"{words.privacy(privacy)} That is of what left the site; this model is exact."
        if home.simulated_sites:
            records.save(home.store / "scorecard", Scorecard(counts=counts, scores=scores))

    folder = home.store
    if terms.validated:  # the site's own model keeps its results
        folder, results["validated"] = folder / "validation", model.digest
    files.write_json(folder / "results.json", results)
    report, answer = write_site_report(folder), site_answer(results)
    if not terms.validated:
        origin = f"This is the model of the site {home.name}, as of {results['time']}."
        write_card(model, folder / "model", [origin, data_words(results), answer, hiding])
    if home.tells_owner:
        log.info("%s The report is %s.", printable(answer), report)


def _entries(samples: Samples, model: Model, scores: FinalScores) -> dict[str, Any]:
    """A site without labels has no baselines to compare with."""
    has_classes = not model.reading.task
    tested = len(samples.test_rows) if has_classes else 0
    comparable = tested if len(samples.train_rows) else 0
    return {
        "accuracy": metrics.ratio(scores.correct, tested),
        "alone_accuracy": metrics.ratio(scores.alone_correct, comparable),
        "majority_accuracy": metrics.ratio(scores.majority_correct, comparable),
        "gain_interval": gain_interval([(scores, comparable)]),
        "design_effect": scores.design_effect,
        "modalities": sorted(samples.columns),
        "classes": model.classes,
        "own_classes": samples.take(samples.train_rows).classes if has_classes else [],
        "confusion": scores.confusion.tolist(),
    }


def _notes(data: LocalData, common: Schema, model: Model) -> Iterator[str]:
    for name, channels in data.wild().items():
        yield f"{name!r} has values far from all others in {some(channels)}; they count as missing"
    if not model.origin.terms.privacy:
        for name, scale in model.schema_.moments.items():
            usual = common.moments.get(name, scale)
            if not np.array_equal(scale.variance, usual.variance):
                yield f"{name!r} is scaled by this site's own mean and spread; check its units"
    yield from data.notes


def _hidden_in_words(reply: protocol.Reply, terms: Terms) -> str:
    """Empty for keys, shares and receipts, which are in the log only."""
    under = "noise" if terms.noised else "a mask"
    if terms.noised and terms.masked:
        under = "noise and a mask"
    match reply:
        case protocol.Description(profile=None):
            return ""
        case protocol.Description() if terms.standing:
            return f"the layout of the data, and its scales under {under}"
        case protocol.Description(profile=profile) if profile and not profile.contributes:
            return "the layout of the data. It has no labels or no epsilon left, so it adds nothing"
        case protocol.Description():
            return "the layout of the data"
        case protocol.Summand():
            return f"a part of the sum of {reply.statistic}, under {under}"
        case protocol.Signatures():
            return f"sums under {under}" if reply.contributions else "no sums"
    return ""


def _in_words(reply: protocol.Reply) -> str:
    match reply:
        case protocol.Description(profile=None):
            return "that the data has not changed"
        case protocol.Description():
            return "names, counts and scales"
        case protocol.Summand():
            return f"a part of the sum of {reply.statistic}"
        case protocol.Initial():
            return "initial weights, which have seen no data"
        case protocol.Signatures():
            return f"{_kind_of(reply)} of {', '.join(reply.contributions) or 'no modality'}"
        case protocol.Uploads() if reply.updates:
            return f"updates of {', '.join(reply.updates)}"
        case protocol.Closed():
            return "counts of right and wrong answers"
    return "scores"


def _kind_of(reply: protocol.Signatures) -> str:
    contributions = reply.contributions.values()
    if any(contribution.scatter for contribution in contributions):
        return "sums"
    if any(contribution.signature for contribution in contributions):
        return "signatures"
    return "means"
