import numpy as np
import pytest
import shap
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from fedsift.maths.labelling import ONE_LABEL
from fedsift.models.fusion import Evidence, Forest
from strategies.maths import shapley


def votes(modalities, n=120):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 4, n)
    right = rng.random((n, modalities)) < np.linspace(0.9, 0.3, modalities)
    return np.where(right, labels[:, None], rng.integers(0, 4, (n, modalities))), labels


def oracle(forest, inputs):
    explainer = shap.TreeExplainer(forest, inputs, feature_perturbation="interventional")
    return explainer.shap_values(inputs)


@pytest.mark.parametrize("modalities", [1, 2, 5])
def test_our_forest_and_its_values_match_the_tree_explainer(modalities):
    said, labels = votes(modalities)
    targets = np.eye(4, dtype=bool)[labels]
    evidence = Evidence(np.eye(4)[said][:, :, None], np.ones(said.shape, bool))
    ours = Forest.fit(evidence, targets, ONE_LABEL, seed=3)
    theirs = RandomForestRegressor(10, max_features="sqrt", random_state=3).fit(said, 1.0 * targets)
    inputs = ours.blocks(evidence)[:50]
    assert ours.combine(inputs) == pytest.approx(theirs.predict(said[:50]))
    values = shapley.shapley_values(ours.combine, inputs, np.random.default_rng(0))
    assert values == pytest.approx(oracle(theirs, 1.0 * said[:50]), abs=1e-6)


def test_sampled_values_are_close_and_add_up():
    said, labels = votes(shapley.EXACT_UP_TO + 3)
    forest = RandomForestClassifier(10, random_state=0).fit(said, labels)
    inputs = 1.0 * said[:30]
    values = shapley.shapley_values(forest.predict_proba, inputs, np.random.default_rng(0))
    found = forest.predict_proba(inputs)
    assert values.sum(axis=1) == pytest.approx(found - found.mean(axis=0))
    assert np.corrcoef(values.ravel(), oracle(forest, inputs).ravel())[0, 1] > 0.99
