"""Checking for the libraries that the light install leaves out."""

from importlib.util import find_spec

from fedsift.errors import UserError

_PIP_PACKAGES = {
    **{module: module for module in ("opendp", "pyarrow", "pyreadstat")},
    **dict.fromkeys(("onnx", "onnxruntime"), "onnx onnxruntime"),
}
"""What to install for the modules that are small enough to add on their own."""


def require(module: str, purpose: str) -> None:
    """Raise a UserError that says how to install `module`, if it is missing."""
    if find_spec(module) is not None:
        return
    message = (
        f"{purpose} needs {module}, which the light install lacks. Install all of fedsift:"
        " `pip install .` in its checkout."
    )
    if module in _PIP_PACKAGES:
        message += f" Or only what this needs: `pip install {_PIP_PACKAGES[module]}`."
    raise UserError(message)
