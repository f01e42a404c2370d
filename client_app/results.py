"""What a site tells its owner: what it sent, and what it gained."""

import logging
from typing import Any

from client_app.home import Home
from fedsift import protocol
from fedsift.common import files, words
from fedsift.common.words import printable, size
from fedsift.data.samples import Samples
from fedsift.maths import metrics
from fedsift.models.model import Model
from fedsift.report import write_site_report
from fedsift.report.site import site_answer
from strategies.loop.results import gain_interval

log = logging.getLogger("fedsift")


def say_sent(reply: protocol.Reply, length: int, privacy: protocol.Privacy | None) -> None:
    if what := _guarded_words(reply, privacy) if privacy else _in_words(reply):
        log.info("Sent %s: %s.", size(length), printable(what))


def _guarded_words(reply: protocol.Reply, privacy: protocol.Privacy) -> str:
    """Keys, shares and receipts are in the log only."""
    under = " and ".join(["noise"] * bool(privacy.epsilon) + ["a mask"] * privacy.secure_sum)
    match reply:
        case protocol.Description(contributes=False):
            return "the layout of the data. It has no labels or no epsilon left, so it adds nothing"
        case protocol.Description():
            return "the layout of the data"
        case protocol.Greeting(description=protocol.Description()):
            return f"the layout of the data, and its scales under {under}"
        case protocol.Summand():
            return f"a part of a sum, under {under}"
        case protocol.Signatures():
            return f"sums under {under}" if reply.signatures else "no sums"
    return ""


def _in_words(reply: protocol.Reply) -> str:
    match reply:
        case protocol.Greeting(description=None):
            return "that the data has not changed"
        case protocol.Greeting() | protocol.Description():
            return "names, counts and scales"
        case protocol.Initial():
            return "initial weights, which have seen no data"
        case protocol.Signatures():
            what = "sums" if reply.scatters else "signatures" if reply.signatures else "means"
            return f"{what} of {', '.join(reply.signatures or reply.moments) or 'no modality'}"
        case protocol.Uploads() if reply.updates:
            return f"updates of {', '.join(reply.updates)}"
        case protocol.FinalScores():
            return "counts of right and wrong answers"
    return "scores"


def save(
    home: Home, model: Model, samples: Samples, scores: protocol.FinalScores, about: dict[str, Any]
) -> None:
    trained, tested = len(samples.train_rows), len(samples.test_rows)
    results = {
        "name": home.name,
        "time": files.now(),
        "n_train": trained,
        "n_test": tested,
        "n_unlabelled": len(samples.unlabelled_rows),
        "accuracy": metrics.ratio(scores.correct, tested),
        "alone_accuracy": metrics.ratio(scores.alone_correct, tested) if trained else None,
        "majority_accuracy": metrics.ratio(scores.majority_correct, tested) if trained else None,
        "gain_interval": gain_interval([(scores, tested)] * bool(trained)),
        "design_effect": scores.design_effect,
        "modalities": sorted(samples.columns),
        "classes": model.schema_.classes,
        "own_classes": samples.take(samples.train_rows).classes,
        "confusion": scores.confusion.tolist(),
        **about,
    }
    files.write_json(home.store / "results.json", results)
    report, answer = write_site_report(home.store), site_answer(results)
    hidden = "It was made with no noise and no secure sum."
    if "privacy" in about:
        hidden = (
            f"{words.privacy(about['privacy'])} That is of what left the site; this model is exact."
        )
    origin = f"This is the model of the site {home.name}, as of {results['time']}."
    model.write_card(home.store / "model", [origin, answer, hidden])
    if not home.peers:
        log.info("%s The report is %s.", printable(answer), report)
