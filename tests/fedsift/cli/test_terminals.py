"""What reaches a terminal, and what Windows does otherwise, as far as it can be staged here."""

import io
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedsift.common.references import is_reference
from tests.support.runs import cli, cli_main
from tests.support.sheets import save, ward, wards

ESCAPE = "\x1b]0;owned\x07"


def test_no_escape_in_a_name_reaches_the_terminal(capsys):
    def table(seed):
        odd = ward(seed).rename(columns={"weight": f"weight{ESCAPE}"})
        return odd.replace({"septic": f"septic{ESCAPE}"})

    data = wards(a=table(0), b=table(1))
    save("new.csv", table(2).assign(**{f"more{ESCAPE}": 1}))
    save("bad.csv", table(2).assign(lactate=[f"1{ESCAPE}"] + [1] * 59))
    shown = [*cli(capsys, "check", data)[1:], *cli(capsys, "run", "--data", data, "--out", "o")[1:]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.stdout, "isatty", lambda: True)
        for file in ("new.csv", "bad.csv"):
            shown += cli(capsys, "predict", "o/sites/a/model", file)[1:]
    text = "".join(shown)
    assert "\x1b" not in text and "\x07" not in text and "\\x1b]0;owned" in text


def test_a_console_that_lacks_a_letter_gets_its_escape(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    assert cli_main("check", wards(Łódź=ward(0))) == 0
    assert "\\u0141ód\\u017a" in console.buffer.getvalue().decode("cp1252")


@pytest.mark.parametrize("path", [r"C:\models\vit", "d:/models/vit"])
def test_a_path_with_a_drive_is_not_code(path):
    assert not is_reference(path) and is_reference("c:Embedder")


def test_compose_needs_no_user_id(capsys, monkeypatch):
    save("data/a.csv", ward(0))
    save("data/b.csv", ward(1))
    assert cli(capsys, "init", "study", "--data", "data")[0] == 0
    monkeypatch.setattr("fedsift.deploy.compose.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr("fedsift.deploy.compose.os", None)
    assert cli(capsys, "provision", "keys", "--compose", "study")[0] == 0
    assert "/data.csv" in Path("keys/compose.yaml").read_text()
