"""FedProx (Li et al., arXiv:1812.06127): FedAvg, with a pull towards the shared weights."""

from typing import Annotated

from pydantic import Field

from fedsift.config import settings
from fedsift.config.settings import setting
from fedsift.values import Plan
from strategies.base import Strategy


class FedProx(Strategy):
    class Options(settings.Options):
        mu: Annotated[float, Field(ge=0)] = setting(
            0.1, "Adds mu / 2 * |w - shared|^2 to the loss. A head's features count as of length 1."
        )

    options: Options

    def plan(self) -> Plan:
        return super().plan().but(proximal=self.options.mu)
