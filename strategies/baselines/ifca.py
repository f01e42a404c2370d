"""IFCA (Ghosh et al., arXiv:2006.04088): of K encoders, a site trains the one that fits best."""

from fedsift.config import settings
from fedsift.config.settings import Count, setting
from fedsift.values import Training
from strategies.base import Strategy


class IFCA(Strategy):
    class Options(settings.Options):
        k: Count = setting(3, "Encoders per modality.")

    options: Options

    def encoder_training(self) -> Training:
        return super().encoder_training().but(candidates=self.options.k)
