"""Signs, in the names of classes, that sites code their labels in different ways."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping

Classes = Mapping[str, Collection[str]]
"""Each site's, by its name."""
LABELS = "labels"
"""What `accept` names if the differences are meant."""


def objections(classes: Classes, accept: Collection[str]) -> list[str]:
    """For a coordinator, which knows no more of the labels than their names."""
    if LABELS in accept:
        return []
    causes = differences(classes, lambda low, high: True)
    return [f"{cause} If it is meant, set accept={LABELS}." for cause in causes]


def differences(classes: Classes, match_if_shifted: Callable[[str, str], bool]) -> Iterator[str]:
    """`match_if_shifted` tells if one site's class 0 may be another's 1, and so on."""
    held = {site: frozenset(labels) for site, labels in classes.items()}
    every_label = sorted({label for labels in held.values() for label in labels})
    for first, second in similar_labels(every_label):
        if not any({first, second} <= labels for labels in held.values()):
            yield f"The labels '{first}' and '{second}' nearly match. Use one spelling."

    sites = {coding: site for site, coding in held.items() if len(coding) > 1}
    for coding, site in sites.items():
        others = {label for labels in held.values() if not labels <= coding for label in labels}
        if len(sites) > 1 and others and coding.isdisjoint(others):
            yield (
                f"Site '{site}' has the classes {', '.join(sorted(coding)[:4])}, and others have"
                f" {', '.join(sorted(others)[:4])}. Give a class one name everywhere."
            )
            return
    if len(sites) == 2 and all(label.isdecimal() for label in every_label):
        low, high = sorted(sites, key=lambda coding: min(map(int, coding)))
        is_shifted = {str(int(label) + 1) for label in low} == high
        if is_shifted and match_if_shifted(sites[low], sites[high]):
            yield (
                f"Site '{sites[high]}' seems to count its classes from {min(high, key=int)}, and"
                f" '{sites[low]}' from {min(low, key=int)}. Use the same codes everywhere."
            )


def similar_labels(classes: list[str]) -> Iterator[tuple[str, str]]:
    """Labels that differ in accents or punctuation, or by a slip of one letter."""
    label_of: dict[str, str] = {}
    for label in classes:
        spellings = _spellings(label)
        twins = (label_of[spelling] for spelling in sorted(spellings) if spelling in label_of)
        if twin := next(twins, ""):
            yield twin, label
        label_of |= dict.fromkeys(spellings, label)


def _spellings(label: str) -> set[str]:
    """A label's bare letters. For a long word, also those without one letter or a plural s."""
    folded = unicodedata.normalize("NFKD", label).casefold()
    letters = re.sub(r"[^\w+\-.]|_|(?<=[a-z])[-.](?=[a-z])|(?<=\.\d)0+$", "", folded)
    if len(letters) < 6 or not letters.isalpha():
        return {letters}
    slips = {letters[:index] + letters[index + 1 :] for index in range(1, len(letters))}
    slips.discard(letters[:-1])  # classes such as grade A and grade B differ only there
    return {letters, letters.removesuffix("s"), *slips}
