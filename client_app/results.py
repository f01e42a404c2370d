"""What a site tells its owner: what it sent, and what it gained."""

import logging

from client_app.home import Home
from fedsift import files, metrics, protocol
from fedsift.data.samples import Samples
from fedsift.report import write_site_report
from fedsift.report.site import site_answer
from fedsift.report.words import printable, size

log = logging.getLogger("fedsift")


def say_sent(reply: protocol.Reply, length: int, privacy: protocol.Privacy | None) -> None:
    if words := _guarded_words(reply, privacy) if privacy else _in_words(reply):
        log.info("Sent %s: %s.", size(length), printable(words))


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
    home: Home,
    setup: protocol.Setup,
    samples: Samples,
    scores: protocol.FinalScores,
    spent: tuple[int, int],
    privacy: protocol.Privacy | None,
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
        "bytes_up": spent[0],
        "bytes_down": spent[1],
        "modalities": sorted(samples.columns),
        "classes": setup.schema_.classes,
        "own_classes": samples.take(samples.train_rows).classes,
        "confusion": scores.confusion.tolist(),
    }
    if privacy:
        unit = "sample" if samples.groups is None else "group"
        results["privacy"] = privacy.model_dump(exclude={"classes"}) | {"unit": unit}
    files.write_json(home.store / "results.json", results)
    report = write_site_report(home.store)
    if not home.peers:
        log.info("%s The report is %s.", site_answer(results), report)
