"""What a deployed site's owner decides. The coordinator can tighten these, never loosen them."""

from collections.abc import Collection

from fedsift.errors import UserError, nearest
from fedsift.protocol import Budget, Reading
from fedsift.settings import Count, Limits, listed, setting


class Policy(Limits):
    private: str = setting("", "Modalities from which nothing is ever sent: 'audio, notes'.")
    min_class_size: Count = setting(
        3, "The fewest samples behind a mean or an update that is sent."
    )
    allow_code: bool = setting(False, "Run a study's own code: a recipe or a module:factory.")
    ignore: str = setting("", "Files and columns to leave out, as patterns.")
    multi_label: bool = setting(False, "A sample may have several labels, written 'a|b'.")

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
        return reading.but(
            min_class_size=max(reading.min_class_size, self.min_class_size),
            ignore=[*reading.ignore, *listed(self.ignore)],
            multi_label=reading.multi_label or self.multi_label,
        )


def budget_of(limits: Limits) -> Budget:
    values = {name: getattr(limits, name) for name in Limits.model_fields}
    return Budget(
        **{k.replace("budget_", ""): None if v == "none" else v for k, v in values.items()}
    )
