"""What `fedsift.run` and `fedsift.compare` return. Both show themselves in a notebook."""

from html import escape
from pathlib import Path
from typing import Any

import pandas as pd

from fedsift.common import files, words
from fedsift.common.files import read_json
from fedsift.errors import UserError, nearest
from fedsift.inference.predictor import Predictor
from fedsift.report import comparison
from fedsift.report.outputs import read_run


class RunResult:
    def __init__(self, out: Path) -> None:
        self.out = out
        self._run = read_run(out)
        self.summary: dict[str, Any] = read_json(out / "summary.json")

    @property
    def history(self) -> pd.DataFrame:
        """A row per round."""
        return pd.DataFrame(self._run.history).drop(columns="format").set_index("round")

    @property
    def sites(self) -> pd.DataFrame:
        """A row per site, from the smallest gain over training alone to the largest."""
        sites = pd.DataFrame(self._run.sites()).set_index("name")
        return sites.drop(columns=["measures", "elsewhere", "subgroups", "risk"], errors="ignore")

    def model(self, site: str) -> Predictor:
        """Open the model that the run made for a site."""
        if site not in self.summary["sites"]:
            hint = nearest(site, self.summary["sites"])
            raise UserError(f"The run has no site '{site}'. Did you mean '{hint}'?")
        return Predictor(self.out / "sites" / files.folder_name(site) / "model")

    def __repr__(self) -> str:
        return f"{self._run.answer()}\nReport: {words.short(self.out) / 'report.html'}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self._run.answer())}</p>{self.sites.to_html(max_rows=30)}"


class ComparisonResult:
    def __init__(self, out: Path) -> None:
        self.out = out
        self._comparison = comparison.read(out)
        self.runs = {
            strategy: [RunResult(out / folder) for folder in folders]
            for strategy, folders in self._comparison.folders.items()
        }

    @property
    def table(self) -> pd.DataFrame:
        """A row per strategy, with the columns of `comparison.csv`."""
        header, *rows = self._comparison.spreadsheet()
        cells = [[float("nan") if cell == "" else cell for cell in row] for row in rows]
        return pd.DataFrame(cells, columns=header).set_index("strategy")

    def __repr__(self) -> str:
        table = words.table(self._comparison.rows())
        report = words.short(self.out) / "report.html"
        return f"{table}\n\n{self._comparison.caption()}\nReport: {report}"

    def _repr_html_(self) -> str:
        header, *rows = self._comparison.rows()
        table = pd.DataFrame(rows, columns=header).to_html(index=False)
        return f"{table}<p>{escape(self._comparison.caption())}</p>"
