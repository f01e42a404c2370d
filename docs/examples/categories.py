"""sift, and beside it how many training samples have each category, over all sites."""

from typing import Any

from fedsift.schema import tables
from strategies import Field, Sift, SiteData, Statistic, Totals


def categories_of(totals: Totals, modality: str) -> list[str]:
    return list(filter(tables.category_of, totals.schema.modalities[modality].channels))


class CategoryCounts(Statistic):
    name = "categories"

    def fields(self, totals: Totals) -> dict[tuple[str, str], Field]:
        """A count for each category. A sample has one in each column."""
        fields = {}
        for name in totals.schema.modalities:
            if categories := categories_of(totals, name):
                columns = len(tables.by_column(categories))
                fields[name, "counts"] = Field((len(categories),), bound=columns**0.5)
        return fields

    def compute(self, site: SiteData, totals: Totals) -> dict[tuple[str, str], Any]:
        counts = {}
        for name, key in self.fields(totals):
            if table := site.samples.columns.get(name):
                values = tables.aligned(table.values, table.channels, categories_of(totals, name))
                counts[name, key] = site.weights @ (values == 1)
        return counts

    def report(self, totals: Totals) -> dict[str, Any]:
        by_category: dict[str, float] = {}
        for (name, _), counts in totals[self.name].items():
            by_category |= zip(categories_of(totals, name), counts.round().tolist(), strict=True)
        return {"categories": by_category}


class Counting(Sift):
    extra_statistics = (CategoryCounts,)
