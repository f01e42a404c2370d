"""Names and numbers with their limits."""

from typing import Annotated, Literal

from pydantic import Field

from fedsift import limits

JOINT = "(joint)"
"""The part of a joint encoder that belongs to no single modality."""

Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
Natural = Annotated[int, Field(ge=0, le=limits.SAMPLES)]
ByteCount = Annotated[int, Field(ge=0, le=limits.BUDGET)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{0,32}$")]
Kind = Literal["image", "signal", "table", "text", "audio"]
