"""Loading the object that a `module:name` reference points to."""

import importlib
import re
from operator import attrgetter
from typing import Any, TypeVar

from fedsift.errors import UserError

T = TypeVar("T")

_registry: dict[str, type] = {}
"""Classes that `reference_to` has named. Those of a notebook or a function cannot be imported."""


def reference_to(kind: type) -> str:
    """The `module:name` of a class. In this process it resolves even if it cannot be imported."""
    reference = f"{kind.__module__}:{kind.__qualname__}"
    _registry[reference] = kind
    return reference


def is_reference(name: str) -> bool:
    """Whether `name` has the form `module:name`. timm's prefixes name weights, not code."""
    is_windows_path = re.match(r"[a-zA-Z]:[\\/]", name)
    return (
        ":" in name
        and not is_windows_path
        and not name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))
    )


def resolve(reference: str) -> Any:
    """Import the object that `module:name` points to, or raise UserError."""
    if reference in _registry:
        return _registry[reference]
    module, _, name = reference.partition(":")
    try:
        return attrgetter(name)(importlib.import_module(module.removesuffix(".py")))
    except (ImportError, AttributeError, SyntaxError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot load '{reference}': {error}. Write it as module:name, with the module"
            " installed, in the study's folder or in the current folder."
        ) from None


def resolve_class(reference: str, base: type[T]) -> type[T]:
    """The class that `module:name` points to. Raises UserError unless it derives from `base`."""
    kind = resolve(reference)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UserError(
            f"'{reference}' is no {base.__name__.lower()}. Derive it from"
            f" {base.__module__}.{base.__name__}."
        )
    return kind
