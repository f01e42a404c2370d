"""The yardstick is as good as the best of the usual tools, whichever that is."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from fedsift.config.settings import Settings
from fedsift.data.columns import Column
from fedsift.data.federation import reading_of
from fedsift.data.samples import Samples
from fedsift.maths import metrics
from fedsift.maths.labelling import ONE_LABEL, SEVERAL_LABELS
from fedsift.models.alone import Alone

TRUTHS = {
    "a line": lambda table: table @ np.linspace(-0.6, 0.6, 12) - 2,
    "steps": lambda table: 5 * ((table[:, 0] > 0.5) & (table[:, 1] > -0.5)) - 3,
}


def drawn(truth, seed, n):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(n, 12))
    labels = (rng.random(n) < expit(TRUTHS[truth](table))).astype(int)
    named = [(str(label),) for label in labels]
    return table, labels, Samples("", [*map(str, range(n))], named, {"lab": Column.of_array(table)})


@pytest.mark.parametrize("truth", TRUTHS)
def test_alone_is_about_the_better_of_logistic_regression_and_boosting(truth):
    *training, samples = drawn(truth, 0, 2000)
    table, labels, fresh = drawn(truth, 1, 4000)
    boosting = HistGradientBoostingClassifier(max_depth=3, early_stopping=True, random_state=0)
    losses = [
        log_loss(labels, tool.fit(*training).predict_proba(table))
        for tool in (LogisticRegression(), boosting)
    ]
    alone = Alone([samples], ["0", "1"], False, reading_of(Settings()), uniform=False)
    assert log_loss(labels, alone.probabilities(fresh)) < min(losses) + 0.008 < max(losses)


def test_log_losses_are_scikit_learns():
    rng = np.random.default_rng(0)
    chances, labels = rng.dirichlet(np.ones(3), 50), rng.integers(0, 3, 50)
    targets = np.eye(3, dtype=bool)[labels]
    assert metrics.log_losses(targets, chances, ONE_LABEL).mean() == pytest.approx(
        log_loss(labels, chances)
    )
    assert metrics.log_losses(targets, chances, SEVERAL_LABELS).mean() == pytest.approx(
        log_loss(targets.ravel(), chances.ravel())
    )
