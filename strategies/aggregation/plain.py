"""The plain sum: the coordinator sees each site's vector, and adds them up."""

from collections.abc import Iterable, Sequence

from fedsift.common.records import Array
from fedsift.privacy.vectors import Format
from fedsift.values import Total
from strategies.aggregation.base import Aggregator, Exchange, Participant, Query, Summand


def add(format: Format, vectors: Iterable[bytes]) -> bytes:
    """The sum of packed vectors. Every statistic is added up here, masked or not."""
    total = format.encode({})
    for vector in vectors:
        total += format.unpack(vector)
    return format.pack(total)


class Plain(Aggregator):
    def send(
        self, site: Participant, query: Query, summand: Summand, inbox: Sequence[bytes]
    ) -> Array:
        return summand(site.modalities, 1)

    def total(self, exchange: Exchange, query: Query) -> tuple[Total, list[str]]:
        vectors = exchange.summands({site: [] for site in exchange.min_sites}, exchange.quorum)
        total = Total(vector=add(query.format, vectors.values()), sites=len(vectors), threshold=1)
        return total, list(vectors)
