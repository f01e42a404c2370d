"""The docs stay true to the code. With UPDATE_DOCS=1, the settings page is rewritten."""

import os
import re

from fedsift.config.policy import Policy
from fedsift.config.settings import DEMO, Settings, words_in
from fedsift.config.study import read_study, toml_value
from server_app.catalogue import BUILT_IN, configure
from tests.support.runs import ROOT

INTRODUCTION = """# Settings

A study keeps its settings in `pyproject.toml`, under `[tool.flwr.app.config]`. `--set KEY=VALUE`
overrides any of them. `fedsift run` takes relative paths in a study from the study's folder. Sizes
take the units kB, MB, GB, KiB, MiB and GiB.

Bare `fedsift run` is the demo: these defaults, but for {demo}.
"""


INHERITED = {key for kind in BUILT_IN.values() for key, _ in kind.inherited()}


def table(sections):
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for prefix, options in sections.items():
        for key, about in options.keys().items():
            if prefix + key in INHERITED:
                continue
            words = words_in(about.annotation)
            choices = f" One of {', '.join(f'`{w}`' for w in words)}." if len(words) > 1 else ""
            default = (
                float(f"{about.default:.3g}") if type(about.default) is float else about.default
            )
            meaning = about.description.replace("|", "\\|").replace("*", "\\*")
            rows.append(f"| `{prefix}{key}` | `{toml_value(default)}` | {meaning}{choices} |")
    return "\n".join(rows)


def test_the_settings_page_is_the_models():
    demo = ", ".join(f"`{key}={value}`" for key, value in DEMO.items())
    strategies = {f"{name}.": BUILT_IN[name].Options for name in sorted(BUILT_IN)}
    page = (
        f"{INTRODUCTION.format(demo=demo)}\n## A study\n\n{table({'': Settings})}\n\n"
        f"## Strategies' options\n\n{table(strategies)}\n\n## A site's owner\n\n"
        "Give these to `fedsift join --set`, or in a SuperNode's `--node-config`.\n\n"
        f"{table({'': Policy})}\n"
    )
    if os.environ.get("UPDATE_DOCS"):
        (ROOT / "docs/settings.md").write_text(page)
    assert (ROOT / "docs/settings.md").read_text() == page


def test_the_checkout_is_the_demo_with_every_key_written_out():
    expected = {
        key: value for each in BUILT_IN.values() for key, value in each(DEMO).config().items()
    }
    expected = {key: value for key, value in expected.items() if key not in INHERITED}
    assert read_study(ROOT).config == expected | {"strategy": "sift"}


def test_the_papers_studies_are_valid():
    studies = sorted((ROOT / "benchmarks/studies").iterdir())
    assert [configure(read_study(folder).config).name for folder in studies] == [
        "fmcl",
        "fmcl",
        "mfedmc",
    ]


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
