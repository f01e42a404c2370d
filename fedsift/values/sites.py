"""What a coordinator knows of a site: its profile, its keys, and how its model has scored."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from fedsift import limits
from fedsift.common.records import Finite, Record
from fedsift.values.names import Name, Natural
from fedsift.values.schema import Moments, Shape
from fedsift.values.terms import Budget

_SiteCount = Annotated[int, Field(ge=0, le=limits.SITES)]
_Loss = Annotated[float, Field(ge=0, le=limits.BUDGET)]
_PublicKey = Annotated[bytes, Field(min_length=32, max_length=32)]


class Profile(Record):
    """What a site holds. Under a secure sum or noise it has no counts, and no exact moments."""

    name: Name
    simulated_sites: _SiteCount
    """How many sites its simulation has. Zero from a deployed site."""
    n_train: Natural = 0
    """Labelled training samples."""
    n_unlabelled: Natural = 0
    n_test: Natural = 0
    classes: Annotated[list[Name], Field(max_length=limits.CLASSES)]
    n_classes: Natural = 0
    """How many of those it has training samples of."""
    multi_label: bool
    modalities: Annotated[dict[Name, Shape], Field(min_length=1, max_length=limits.MODALITIES)]
    moments: dict[Name, Moments] = {}
    """Of signal channels and table columns."""
    wide: dict[Name, Moments] = {}
    """Of embeddings that the frame will project."""
    wild: dict[Name, Annotated[list[Name], Field(max_length=limits.CHANNELS)]] = {}
    """The channels that hold a value such as -9999. Neither the value nor its sample is named."""
    private: list[Name] = []
    """Modalities from which nothing but the shape will be sent."""
    budget: Budget
    contributes: bool = False
    """It has labels, and under noise enough epsilon left, to add to the statistics."""
    min_sites: _SiteCount = 0
    """The smallest secure sum that its owner allows."""
    grouped: bool = False
    """Under noise: its unit of privacy is a group, and not a sample."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, moments in self.moments.items():
            shape = self.modalities.get(name)
            if shape is None or len(moments.mean) != len(shape.channels):
                raise ValueError("moments do not match the channels")
        for name, moments in self.wide.items():
            if name not in self.modalities or len(moments.mean) != self.modalities[name].width:
                raise ValueError("moments do not match the embedding")
        return self


class FinalScores(Record):
    """Counts over a site's test samples. Regression and survival have only `sums`."""

    correct: Natural = 0
    alone_correct: Natural = 0
    majority_correct: Natural = 0
    rare: Natural = 0
    rare_correct: Natural = 0
    confusion: Finite = np.zeros(0, "i4")
    """(true, predicted) counts; with several labels per sample, (class, true, predicted)."""
    histograms: Finite = np.zeros(0, "i4")
    """(class, is that class, bin) counts of the predicted probability."""
    gained: Natural | None = None
    """The samples that the model gets right, and training alone does not."""
    design_effect: Annotated[float, Field(ge=1, le=limits.BUDGET)] = 1.0
    """How many test samples are worth an independent one, where patients have several."""
    loss: _Loss | None = None
    alone_loss: _Loss | None = None
    """The summed log losses."""
    alone_histograms: Finite | None = None
    sums: Finite | None = None
    """As `fedsift.scores.sheet` lays them out."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({part is None for part in (self.loss, self.alone_loss, self.alone_histograms)}) > 1:
            raise ValueError("the losses and the histograms of training alone come together")
        return self


class Credential(Record):
    key: Annotated[str, Field(max_length=1000)]
    endorsement: bytes
    """The authority's signature on a site's name and public key."""


class Advert(Record):
    """A site's public keys for one secure sum, and what it will add to it."""

    cipher_key: _PublicKey
    mask_key: _PublicKey
    modalities: Annotated[list[Name], Field(max_length=limits.MODALITIES)]
    fewest: Annotated[int, Field(ge=2, le=limits.SUMMED_SITES)]
    """The fewest sites that its owner allows in the sum."""
    signature: bytes = b""


class Peer(Record):
    """A site in a secure sum, as the others are told of it."""

    name: Name
    advert: Advert
    credential: Credential | None
