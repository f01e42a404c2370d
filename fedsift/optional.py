"""What the light install leaves out."""

from importlib.util import find_spec

from fedsift.errors import UserError


def require(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        alone = " Or only that: `pip install opendp`." * (module == "opendp")
        raise UserError(
            f"{purpose} needs {module}, which the light install lacks. Install all of fedsift:"
            f" `pip install .` in its checkout.{alone}"
        )
