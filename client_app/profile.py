"""What a site says that it holds: the layout, and in a plain run its counts and scales too."""

import math

from client_app.home import Home
from client_app.local_data import LocalData
from client_app.screening import with_categories_of
from client_app.summands import Summands
from fedsift.config.policy import budget_of
from fedsift.data.columns import Column
from fedsift.models import embedders
from fedsift.privacy import noise
from fedsift.schema import tables
from fedsift.values import Profile, Reading, Shape
from strategies.method import Method
from strategies.site import summaries


def profile_of(
    home: Home, data: LocalData, method: Method, summands: Summands, founding: bool
) -> Profile:
    terms, samples = method.terms, data.samples
    names_classes = not terms.noised or home.simulated_sites
    listed = terms.privacy.classes if terms.privacy else []
    layout = Profile(
        name=home.name,
        simulated_sites=home.simulated_sites,
        classes=listed or (samples.classes if names_classes else []),
        multi_label=samples.multi_label,
        modalities=_bare_shapes(data) if terms.noised else _shapes(data),
        private=sorted(data.private),
        budget=budget_of(home.policy),
        contributes=len(samples.test_rows if terms.validated else samples.train_rows) > 0,
    )
    if terms.validated and not terms.privacy:
        return layout.but(n_test=len(samples.test_rows))
    if not terms.privacy:
        return _with_counts(layout, data, method.framed and founding)

    layout.min_sites = home.policy.min_sites
    if terms.noised:
        noise.require_sampler()
        layout.contributes = data.has_labels and summands.affords_run()
        layout.grouped = samples.groups is not None
    if terms.noised and terms.standing:
        return method.noised_profile(layout, summands.noised_alone)
    return layout


def _with_counts(layout: Profile, data: LocalData, for_frame: bool) -> Profile:
    """`for_frame` adds the moments that only the making of a frame needs."""
    samples, described = data.samples, data.described
    summarised = described.only(described.summarised)
    moments = summaries.channel_moments(summarised)
    if for_frame:
        moments |= summaries.channel_moments(described.only(described.unsummarised))
    return layout.but(
        n_train=len(samples.train_rows),
        n_unlabelled=len(samples.unlabelled_rows),
        n_test=len(samples.test_rows),
        n_classes=len(data.training.samples.classes),
        moments=moments,
        wide=summaries.wide_moments(summarised, data.reading) if for_frame else {},
        wild={name: wild for name, wild in data.wild().items() if name in described.shareable},
    )


def _shapes(data: LocalData) -> dict[str, Shape]:
    """A table names only categories that enough samples have, and a private one none."""
    shapes = {}
    for name, column in data.described.samples.columns.items():
        if column.kind != "table":
            column = data.samples.columns[name]
        elif name in data.private:
            column = with_categories_of(column, data.described.samples.units, math.inf)
        shapes[name] = embedders.describe(column, data.reading)
    return shapes


def _bare_shapes(data: LocalData) -> dict[str, Shape]:
    return {
        name: _bare_shape(column, data.reading) for name, column in data.samples.columns.items()
    }


def _bare_shape(column: Column, reading: Reading) -> Shape:
    """For noise: with no category, no kind of column, and no length that the samples decide."""
    shape = embedders.describe(column, reading).but(probed=True)
    if shape.flexible:
        columns = sorted(tables.by_column(shape.channels))
        return shape.but(channels=columns, width=len(columns))
    return shape.but(length=reading.window) if shape.ragged else shape
