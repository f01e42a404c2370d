"""From format 1 to format 3, which added fields and settings."""

from fedsift.storage.formats import Content


def _checkpoint(old: Content) -> Content:
    config = {"epsilon": "none", "secure-sum": False} | old["config"]
    return old | {"config": config, "rules": 0}


def _model(old: Content) -> Content:
    """Such a model cannot tell unfamiliar samples, and knows nothing of its site's classes."""
    reading = old["reading"] | {"rules": 0}
    return old | {"reading": reading, "pooled": {}, "advice": {}, "familiar": {}, "counts": []}


STEPS = {"Checkpoint": _checkpoint, "Model": _model}
