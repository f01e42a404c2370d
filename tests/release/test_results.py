"""Every case gives what was recorded. A change of method records its cases anew."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.release import cases

RECORDED = json.loads(Path(__file__).with_name("results.json").read_text())
# Between processors, probabilities differ by up to 0.003, which can turn one test sample.
PROBABILITY, SCORE = 0.02, 0.03


def test_every_case_is_recorded():
    assert set(RECORDED) == set(cases.CASES), cases.__doc__


@pytest.mark.parametrize("name", cases.CASES)
def test_a_case_gives_what_was_recorded(name):
    result, recorded = cases.result_of(name), RECORDED[name]
    assert result.keys() == recorded.keys()
    for key in ("rounds", "groups", "epsilon", "notes"):
        assert result[key] == recorded[key]
    for key in cases.SCORES:
        assert result[key] == pytest.approx(recorded[key], abs=SCORE)
    assert result["bytes_up"] <= 1.05 * recorded["bytes_up"]
    for model in {"site", "shared", "adapted"} & recorded.keys():
        assert result[model] == pytest.approx(np.array(recorded[model]), abs=PROBABILITY)
        assert result[f"{model} flags"] == pytest.approx(recorded[f"{model} flags"], abs=1)
