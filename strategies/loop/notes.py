"""What people should know about a site's data, going by its description."""

from collections.abc import Iterator

from fedsift.protocol import Description
from fedsift.schema import agreement, frame, tables
from fedsift.values import Plan, Schema


def notes(held: Schema, plan: Plan, site: Description) -> Iterator[str]:
    for modality, channels in site.wild.items():
        names = _some(channels)
        yield f"{modality!r} has values far from all others in {names}; they count as missing"
    shapes = held.modalities
    for modality, shape in site.modalities.items():
        own_columns, usual = (tables.by_column(s.channels) for s in (shape, shapes[modality]))
        if shape.flexible and (absent := sorted(usual.keys() - own_columns.keys())):
            yield f"{modality!r} lacks {_some(absent)}; that counts as missing"
        if shape.flexible and (unused := sorted(own_columns.keys() - usual.keys())):
            yield f"the frame of {modality!r} was made without {_some(unused)}, so that is not used"
    for modality, own in agreement.moments_of(site, shapes, len(held.classes)).items():
        common, channels = held.moments.get(modality), shapes[modality].channels
        if common and (cause := frame.oddness(own, common, modality, channels)):
            yield cause
    if site.n_unlabelled and (plan.signature != "sums" or not held.labelling.exclusive):
        yield f"its {site.n_unlabelled} unlabelled samples are left out; this run cannot use them"
    if not site.n_train and not site.n_unlabelled:
        yield "it has only test samples, so it judges the shared model and adds nothing to it"


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + " and more" * (len(names) > 5)
