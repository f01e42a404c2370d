"""Loading the object that a `module:name` reference points to."""

import importlib
from typing import Any

from fedsift.errors import UserError


def is_reference(name: str) -> bool:
    return ":" in name


def resolve(reference: str) -> Any:
    module, _, name = reference.partition(":")
    try:
        return getattr(importlib.import_module(module.removesuffix(".py")), name)
    except (ImportError, AttributeError, SyntaxError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot load '{reference}': {error}. Write it as module:name, with the module"
            " installed, in the study's folder or in the current folder."
        ) from None
