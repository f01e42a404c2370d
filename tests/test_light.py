"""The install without torch."""

import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.data import write_images
from tests.support.runs import ROOT
from tests.support.sheets import ward, wards

MODULES = {"python-gdcm": "gdcm"}


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def without_the_rest(*commands):
    """In a process that can import none of the libraries that the light install leaves out."""
    whole, light = (set(project(f)["project"]["dependencies"]) for f in (ROOT, ROOT / "light"))
    absent = [MODULES.get(name := each.partition(">")[0], name) for each in whole - light]
    script = f"""if True:
        import sys
        from importlib.machinery import PathFinder
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *rest: None if name in {absent} else find(name, *rest)
        from fedsift.cli import main
        for command in {[list(map(str, each)) for each in commands]}:
            sys.argv[1:] = command
            try:
                main()
            except SystemExit as end:
                print("status", end.code, file=sys.stderr)
    """
    line = [sys.executable, "-c", script]
    return subprocess.run(line, capture_output=True, text=True, timeout=200).stderr


def test_it_is_the_same_package_with_fewer_libraries():
    whole, light = project(ROOT), project(ROOT / "light")
    assert set(light["project"]["dependencies"]) < set(whole["project"]["dependencies"])
    assert light["project"]["version"] == whole["project"]["version"] + "+light"
    packages = [each["tool"]["hatch"]["build"]["targets"]["wheel"] for each in (whole, light)]
    assert packages[0]["packages"] == list(packages[1]["force-include"].values())


def test_signals_and_tables_need_nothing_else_and_the_rest_says_what_it_needs(signals):
    tables, images = wards(a=ward(0), b=ward(1)), write_images(Path("images"))
    said = without_the_rest(
        ["run", "--data", signals, "--out", "one", "--rounds", 1],
        ["predict", "one/model", signals / "s0.npz"],
        ["run", "--data", tables, "--out", "two"],
        ["provision", "keys", "--host", "localhost", "--site", "a"],
        ["run", "--data", images],
        ["run", "--data", signals, "--strategy", "fedavg"],
        ["join", "keys/sites/a", "--data", images / "a", "--once"],
    )
    assert [line for line in said.splitlines() if line.startswith("status")] == [
        *["status 0"] * 4,
        *["status 2"] * 3,
    ], said
    assert said.count("needs torch, which the light install lacks") == 3
