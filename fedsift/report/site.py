"""The sentence that a site's own results add up to."""

from typing import Any

from fedsift.common.words import percent
from fedsift.report.verdict import gain_interval, gain_words, missed_words


def site_answer(site: dict[str, Any]) -> str:
    if site["accuracy"] is None:
        return "The model is ready. This site has no test samples to score it on."
    scored = f"The model gets {percent(site['accuracy'])} of {site['n_test']} test samples right"
    if (alone := site["alone_accuracy"]) is None:
        lone = "With no labels to train on, this site would have had no model alone."
        return f"{scored}.{missed_words(site)} {lone}"
    gain = gain_words(site["accuracy"] - alone, gain_interval(site, site["n_test"]))
    return f"{scored}, against {percent(alone)} for training alone: {gain}.{missed_words(site)}"
