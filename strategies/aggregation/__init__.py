"""Aggregators: how sites' parts of a statistic become a total.

An aggregator knows nothing of what is summed, or of when sites are asked. It has a half at the
site, `send`, and a half at the coordinator, `total`. One can wrap another:

    Plain()                   each site's vector leaves as it is
    SecureSum()               under masks that cancel only in the total
    Gaussian(Plain())         with all the noise that it needs
    Gaussian(SecureSum())     with a share of the noise, and under masks
"""

from fedsift.values import Privacy
from strategies.aggregation.base import Aggregator, Exchange, Participant, Query, TooFewError
from strategies.aggregation.gaussian import Gaussian
from strategies.aggregation.plain import Plain, add
from strategies.aggregation.secure import SecureSum

__all__ = [
    "Aggregator", "Exchange", "Participant", "Query", "TooFewError", "add", "aggregator_for",
]  # fmt: skip


def aggregator_for(privacy: Privacy | None) -> Aggregator:
    if privacy is None:
        return Plain()
    inner = SecureSum() if privacy.secure_sum else Plain()
    return Gaussian(inner, privacy.epsilon, privacy.delta) if privacy.epsilon else inner
