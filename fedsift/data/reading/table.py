"""The table that a listing's numbers and categories make."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.columns import Column
from fedsift.data.formats.categories import BINARY, MOST_CATEGORIES, categories_in, has_answers
from fedsift.data.formats.cells import NO_NUMBER, is_number
from fedsift.data.formats.sheet import Sheet
from fedsift.errors import UserError
from fedsift.schema import tables
from fedsift.values import ReadingPlan


def read_table(sheet: Sheet, plan: ReadingPlan) -> Column | None:
    """Make a table with a channel for each column of numbers, and one for each category.

    Under `stable`, an empty column is named too.
    """
    channels = plan.columns("numbers")
    for name in plan.columns("categories"):
        channels += _category_channels(sheet, name)
    table = table_with(sheet, sorted(channels), plan.columns("categories"))
    named = sorted([*channels, *plan.columns("blanks")])
    if not (sheet.reading.stable and named) or (table and table.channels == named):
        return table
    values = np.full((len(sheet), len(named)), np.nan, "f4")
    if table:
        values[:, np.searchsorted(named, table.channels)] = table.values
    return Column("table", values, named)


def table_with(
    sheet: Sheet, channels: Sequence[str], categorical: Sequence[str] = ()
) -> Column | None:
    """Make a table with these channels, but for those of columns that are absent or empty."""
    channels = [channel for channel in channels if tables.column_of(channel) in sheet.names]
    if 4 * len(sheet) * len(channels) > limits.ARRAY_BYTES:
        raise UserError(f"{sheet.path}: its table is over the limit of 4 GiB. Leave columns out.")
    values = np.empty((len(sheet), len(channels)), "f4")
    by_column = defaultdict(list)
    for position, channel in enumerate(channels):
        by_column[tables.column_of(channel)].append(position)
    for name, positions in by_column.items():
        column_channels = [channels[position] for position in positions]
        if column_channels == [name] and name not in categorical and not _is_yes_no(sheet, name):
            values[:, positions[0]] = sheet.numbers(name, remedy=f"; or set categories={name}")
        else:
            values[:, positions] = _one_hot(sheet, name, column_channels)
    filled = np.asarray(~np.isnan(values).all(axis=0))
    if not filled.all():
        channels = list(compress(channels, filled))
        values = values[:, filled]
    return Column("table", values, channels) if channels else None


def _is_yes_no(sheet: Sheet, name: str) -> bool:
    """Whether a column that a model knows as one channel is in words such as yes and no."""
    if sheet.plain(name) is not None:
        return False
    words = categories_in(sheet, name)
    if not has_answers(words):
        return False
    return all(not is_number(text) or text in ("0", "1") for text in words.filled)


def _category_channels(sheet: Sheet, name: str) -> list[str]:
    """Name a channel for each category. Yes and no share one, which bears the column's name."""
    words = categories_in(sheet, name)
    stable = sheet.reading.stable
    categories = set(words.filled)
    channels = []
    if stable or has_answers(words):
        categories -= BINARY
        channels.append(name)
    # Under `stable` all are kept, since which are commonest would depend on every sample.
    if len(categories) > MOST_CATEGORIES and not stable:
        total = len(categories)
        sheet.note(f"of {total} categories in '{name}', the commonest {MOST_CATEGORIES} are used.")
        counts = dict(zip(words.texts, words.counts.tolist(), strict=True))
        by_count = sorted(categories, key=lambda text: (-counts[text], text))
        categories = set(by_count[:MOST_CATEGORIES])
    return channels + sorted({_channel_of(sheet, name, category) for category in categories})


def _channel_of(sheet: Sheet, name: str, category: str) -> str:
    return tables.channel(name, tables.bucket(category) if sheet.reading.stable else category)


def _one_hot(sheet: Sheet, name: str, channels: list[str]) -> Array:
    """Encode a column as (n, channels) of 0 and 1, with NaN where a cell is missing."""
    words = categories_in(sheet, name, [tables.category_of(channel) for channel in channels])
    position_of = {channel: position for position, channel in enumerate(channels)}
    answers = {}
    if name in position_of:
        answers = {"yes": position_of[name], "1": position_of[name], "no": -1, "0": -1}
    positions = []  # of each text's 1; or -1 if it has none
    unknown = []
    for text in words.texts:
        channel = _channel_of(sheet, name, text)
        # Under `stable`, an answer must not fall into a bucket that another sample has filled.
        if text in answers and (sheet.reading.stable or channel not in position_of):
            positions.append(answers[text])
        else:
            positions.append(position_of.get(channel, -1))
            if channel not in position_of and text not in NO_NUMBER:
                unknown.append(text)
    if unknown and len(unknown) == len(words.filled) and all(map(is_number, unknown)):
        known = ", ".join(map(tables.category_of, channels[:5]))
        sheet.complain(0, f"column '{name}' holds numbers, but the model knows it as {known}.")
    elif unknown and len(channels) < MOST_CATEGORIES:
        sheet.note(f"the model knows no category '{unknown[0]}' in column '{name}'.", doubt=True)
    ones = np.array(positions, int)[words.codes]
    values = (ones[:, None] == np.arange(len(channels))).astype("f4")
    values[~words.present] = np.nan
    return values
