"""What each of a site's arrays is, by its name and its shape."""

import re
from collections.abc import Mapping

from fedsift.common.records import Array
from fedsift.common.words import is_named
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.roles import plan_roles
from fedsift.errors import UserError
from fedsift.values import Decision, Kind, Reading, ReadingPlan

_PICTURES = re.compile(r"image|img|picture|photo|pixel|scan|x_?ray")


def plan_arrays(
    source: str, arrays: Mapping[str, Array], reading: Reading, expected: Expected | None
) -> ReadingPlan:
    spelled = {name.casefold(): name for name in arrays}
    roles = plan_roles(spelled, reading.but(class_columns=[]))
    decisions = [decision.but(name=spelled[decision.name]) for decision in roles]
    if "classes" in spelled:
        decisions.append(Decision(role="class", name=spelled["classes"], reason="its name"))
    for name in sorted(arrays.keys() - {decision.name for decision in decisions}):
        array = arrays[name]
        is_colour = array.ndim == 4 and {array.shape[1], array.shape[3]} & {1, 3, 4}
        if (
            not (array.ndim in (2, 3) or is_colour)
            or array.dtype.kind not in "fiub"
            or not array.size
        ):
            raise UserError(
                f"{source}: '{name}' is {array.dtype} of shape {array.shape}. A modality is numbers"
                " of shape (n, features), (n, time, channels) or (n, height, width, colours). Set"
                " ignore or label-column to it."
            )
        kind, reason, setting = _kind_of(name, array, reading)
        if expected and name in expected.shapes and array.ndim == 3:
            kind = "image" if expected.shapes[name].kind == "image" else "signal"
        decisions.append(
            Decision(role=kind, name=name, reason=reason, setting=setting, modality=name)
        )
    return ReadingPlan(sample="row", decisions=decisions)


def _kind_of(name: str, array: Array, reading: Reading) -> tuple[Kind, str, str]:
    """An array's kind, the reason, and what changes it."""
    if array.ndim == 2:
        return "table", "it has two axes", "ignore"
    if array.ndim == 4:
        return "image", "it has four axes", "ignore"
    _, height, width = array.shape
    if min(height, width) >= 8 and not is_named(name, reading.numbers):
        if _PICTURES.search(name.casefold()):
            return "image", "its name", f"numbers={name}"
        if array.dtype == "u1" and height < 2 * width < 4 * height:
            return "image", "it holds bytes, and is about square", f"numbers={name}"
    return "signal", "it has three axes", "a fourth axis, for pictures"
