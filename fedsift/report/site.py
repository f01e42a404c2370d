"""Summing a site's own results up in words."""

from typing import Any

from fedsift.common.words import percent
from fedsift.report import figures
from fedsift.report.verdict import gain_interval, gain_words, missed_words


def site_answer(site: dict[str, Any]) -> str:
    """The headline for a site's results.json: its accuracy, against training alone."""
    if measured := figures.headline(site):
        missed = missed_words(site)
        missed = f" At a threshold of one half,{missed}" if missed else ""
        return f"On {site['n_test']} test samples, {measured}{missed}"
    if site["accuracy"] is None and site["n_test"]:
        return "The model is ready. This site's test samples have no event to score it on."
    if site["accuracy"] is None:
        return "The model is ready. This site has no test samples to score it on."
    scored = f"The model gets {percent(site['accuracy'])} of {site['n_test']} test samples right"
    alone = site["alone_accuracy"]
    if "validated" in site:
        return f"{scored}.{missed_words(site)}"
    if alone is None:
        no_baseline = "With no labels to train on, this site would have had no model alone."
        return f"{scored}.{missed_words(site)} {no_baseline}"
    gain = gain_words(site["accuracy"] - alone, gain_interval(site, site["n_test"]))
    return f"{scored}, against {percent(alone)} for training alone: {gain}.{missed_words(site)}"


def data_words(site: dict[str, Any]) -> str:
    return (
        f"The site had {site['n_train']} labelled samples to train on, {site['n_unlabelled']}"
        f" without a label, and {site['n_test']} to test on."
    )
