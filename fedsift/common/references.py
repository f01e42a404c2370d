"""Loading the object that a `module:name` reference points to."""

import importlib
from operator import attrgetter
from typing import Any

from fedsift.errors import UserError

_named: dict[str, type] = {}
"""Classes that `reference_to` has named. Those of a notebook or a function cannot be imported."""


def reference_to(kind: type) -> str:
    reference = f"{kind.__module__}:{kind.__qualname__}"
    _named[reference] = kind
    return reference


def is_reference(name: str) -> bool:
    """Whether it names code. timm's prefixes name weights."""
    return ":" in name and not name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))


def resolve(reference: str) -> Any:
    if reference in _named:
        return _named[reference]
    module, _, name = reference.partition(":")
    try:
        return attrgetter(name)(importlib.import_module(module.removesuffix(".py")))
    except (ImportError, AttributeError, SyntaxError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot load '{reference}': {error}. Write it as module:name, with the module"
            " installed, in the study's folder or in the current folder."
        ) from None
