"""What the light install leaves out."""

from importlib.util import find_spec

from fedsift.errors import UserError

_SMALL = {"opendp": "opendp"} | dict.fromkeys(("onnx", "onnxruntime"), "onnx onnxruntime")


def require(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        alone = (
            f" Or only what this needs: `pip install {_SMALL[module]}`." if module in _SMALL else ""
        )
        raise UserError(
            f"{purpose} needs {module}, which the light install lacks. Install all of fedsift:"
            f" `pip install .` in its checkout.{alone}"
        )
