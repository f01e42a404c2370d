"""IFCA (Ghosh et al., arXiv:2006.04088): of K encoders, a site trains the one that fits best."""

from fedsift.config import settings
from fedsift.config.settings import Count, setting
from fedsift.values import Plan
from strategies.base import Strategy


class IFCA(Strategy):
    class Options(settings.Options):
        k: Count = setting(3, "Encoders per modality.")

    options: Options

    def plan(self) -> Plan:
        return super().plan().but(candidates=self.options.k)
