"""What people should know about a site's data, going by its profile."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedsift.schema import agreement, frame, tables
from fedsift.values import Moments, Profile, Schema
from strategies.method import Method


def notes(site: Profile, schema: Schema, method: Method) -> Iterator[str]:
    """There are none under a secure sum or noise, where a profile tells too little."""
    if method.terms.privacy:
        return
    for name, channels in site.wild.items():
        yield f"{name!r} has values far from all others in {_some(channels)}; they count as missing"

    for name, shape in site.modalities.items():
        if not shape.flexible:
            continue
        columns = tables.by_column(shape.channels).keys()
        usual = tables.by_column(schema.modalities[name].channels).keys()
        if absent := sorted(usual - columns):
            yield f"{name!r} lacks {_some(absent)}; that counts as missing"
        if unused := sorted(columns - usual):
            yield f"the frame of {name!r} was made without {_some(unused)}, so that is not used"

    for name, moments in agreement.moments_of(site, schema.modalities, len(schema.classes)).items():
        common, channels = schema.moments.get(name), schema.modalities[name].channels
        if common and (cause := frame.oddness(moments, common, name, channels)):
            yield cause
        if common and (dead := _dead(moments, common, channels)):
            yield f"{name!r} never changes in {_some(dead)}, as it does elsewhere. Is it dead?"

    if site.n_unlabelled and not method.uses_unlabelled(schema):
        yield f"its {site.n_unlabelled} unlabelled samples are left out; this run cannot use them"
    if not (site.n_train or site.n_unlabelled or method.terms.validated):
        yield "it has only test samples, so it judges the shared model and adds nothing to it"


def twins(sites: Mapping[str, Profile]) -> Iterator[tuple[str, str]]:
    """A note on each site whose channels have just the same counts and moments as another's."""
    first_with: dict[bytes, str] = {}
    for name, site in sorted(sites.items()):
        varied = [scale for scale in site.moments.values() if scale.variance.any()]
        if varied and min(scale.count for scale in varied) >= frame.FEWEST_VALUES:
            twin = first_with.setdefault(b"".join(scale.pack() for scale in varied), name)
            if twin != name:
                yield name, f"its data seems to be that of {twin!r}, which then counts twice"


def _dead(site: Moments, usual: Moments, channels: list[str]) -> list[str]:
    """The channels that are constant at a site. A yes or no, or a category, may well be."""
    is_constant = site.variance <= (1e-6 * site.mean) ** 2
    is_telling = (site.channel_counts >= 2 * frame.FEWEST_VALUES) & (usual.variance > 0)
    positions = np.flatnonzero(is_constant & is_telling & ~frame.is_binary(usual))
    return [channels[index] for index in positions if not tables.category_of(channels[index])]


def _some(names: list[str]) -> str:
    text = ", ".join(map(repr, names[:5]))
    return f"{text} and more" if len(names) > 5 else text
