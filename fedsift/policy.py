"""What a deployed site's owner decides. The coordinator can tighten these, never loosen them."""

from collections.abc import Collection

from fedsift.errors import UserError, nearest
from fedsift.protocol import Budget, Reading
from fedsift.settings import Count, Layout, Limits, listed, setting

_REVEALING = ("label_column", "categories", "folders")
"""With these a coordinator could have patients' names sent to it, as classes or categories."""
_ADDED = ("ignore", "group_column", "split_column", "text", "missing")


class Policy(Layout, Limits):
    private: str = setting("", "Modalities from which nothing is ever sent: 'audio, notes'.")
    min_class_size: Count = setting(
        3, "The fewest samples behind a mean or an update that is sent."
    )
    allow_code: bool = setting(False, "Run a study's own code: a recipe or a module:factory.")

    def check_private(self, modalities: Collection[str]) -> None:
        """A misspelt name here would share the very modality that it was meant to keep."""
        for name in listed(self.private):
            if name not in modalities:
                hint = nearest(name, modalities)
                raise UserError(
                    f"'private' names '{name}', which is no modality. Did you mean '{hint}'?"
                )

    def check_code(self, reference: str) -> None:
        if not self.allow_code:
            raise UserError(f"The study asks to run '{reference}'. To agree, set allow-code=true.")

    def applied_to(self, reading: Reading) -> Reading:
        """The study's way of reading, with the owner's added to it or in its place."""
        own, asked = self.layout(), dict(reading)
        for name in _REVEALING:
            if asked[name] and not own[name] and not self.allow_code:
                key, value = name.replace("_", "-"), asked[name]
                pair = f"{key}={value if isinstance(value, str) else ','.join(value)}"
                raise UserError(f"The study asks to read the data with {pair}. To agree, set that.")
        merged = {
            name: [*value, *asked[name]] if name in _ADDED else value or asked[name]
            for name, value in own.items()
        }
        fewest = max(reading.min_class_size, self.min_class_size)
        return reading.but(**merged, min_class_size=fewest)


def budget_of(limits: Limits) -> Budget:
    values = {name: getattr(limits, name) for name in Limits.model_fields}
    return Budget(
        **{k.replace("budget_", ""): None if v == "none" else v for k, v in values.items()}
    )
