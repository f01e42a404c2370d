"""Summing a site's own results up in words."""

from typing import Any

from fedsift.common.words import percent
from fedsift.report.verdict import gain_interval, gain_words, missed_words


def site_answer(site: dict[str, Any]) -> str:
    """The headline for a site's results.json: its accuracy, against training alone."""
    if site["accuracy"] is None:
        return "The model is ready. This site has no test samples to score it on."
    scored = f"The model gets {percent(site['accuracy'])} of {site['n_test']} test samples right"
    alone = site["alone_accuracy"]
    if alone is None:
        no_baseline = "With no labels to train on, this site would have had no model alone."
        return f"{scored}.{missed_words(site)} {no_baseline}"
    gain = gain_words(site["accuracy"] - alone, gain_interval(site, site["n_test"]))
    return f"{scored}, against {percent(alone)} for training alone: {gain}.{missed_words(site)}"
