"""Building the encoders that a run calls for: a head in NumPy, or a network in torch."""

from collections.abc import Iterable

from fedsift.common.optional import require
from fedsift.models.designs import NetworkDesign, encoder_names, is_head, network_design
from fedsift.models.head import Head
from fedsift.models.training import Encoder
from fedsift.values import Schema, Training


def encoders(
    training: Training, schema: Schema, modalities: Iterable[str], round: int
) -> list[Encoder]:
    return [build(training, schema, name) for name in encoder_names(training, modalities, round)]


def build(training: Training, schema: Schema, name: str) -> Encoder:
    if is_head(training, schema, name):
        return Head(schema, name, distinct=training.candidates > 1)
    return network(network_design(training, schema, name))


def network(design: NetworkDesign) -> Encoder:
    require("torch", "Training a network, as this strategy or 'encoder' does,")
    from fedsift.models.network import Network

    return Network(design)
