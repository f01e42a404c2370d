"""What people should know about a site's data, going by its description."""

from collections.abc import Iterator

from fedsift import frame
from fedsift.protocol import Description
from strategies.loop.state import State


def notes(state: State, site: Description) -> Iterator[str]:
    for modality, channels in site.wild.items():
        names = ", ".join(map(repr, channels[:5])) + " and more" * (len(channels) > 5)
        yield f"{modality!r} has values far from all others in {names}; they count as missing"
    for modality, own in site.moments_among(len(state.schema_.classes)).items():
        common, channels = state.schema_.moments.get(modality), site.modalities[modality].channels
        if common and (cause := frame.oddness(own, common, modality, channels)):
            yield cause
    if site.n_unlabelled and (
        state.plan.signature != "sums" or not state.schema_.labelling.exclusive
    ):
        yield f"its {site.n_unlabelled} unlabelled samples are left out; this run cannot use them"
    if not site.n_train and not site.n_unlabelled:
        yield "it has only test samples, so it judges the shared model and adds nothing to it"
