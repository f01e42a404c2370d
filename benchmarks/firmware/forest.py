"""The peer: emlearn's random forest, on the usual statistics of each channel of a window."""

from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV

from fedsift.common.records import Array

_WRAPPER = """\
#include <math.h>
#include "model.h"
#include "forest.h"

int fedsift_predict(const float *const inputs[], float *probabilities)
{
    float features[5 * FEDSIFT_INPUTS * FEDSIFT_INPUT_0_CHANNELS], *next = features;
    const int steps = FEDSIFT_INPUT_0_STEPS, channels = FEDSIFT_INPUT_0_CHANNELS;
    for (int channel = 0; channel < FEDSIFT_INPUTS * channels; channel++, next += 5) {
        const float *values = inputs[channel / channels] + channel % channels;
        float mean = 0, squares = 0, changes = 0, low = values[0], high = values[0];
        for (int i = 0; i < steps; i++) mean += values[i * channels] / steps;
        for (int i = 0; i < steps; i++) {
            float value = values[i * channels];
            squares += (value - mean) * (value - mean);
            changes += i ? fabsf(value - values[(i - 1) * channels]) : 0;
            low = value < low ? value : low;
            high = value > high ? value : high;
        }
        next[0] = mean, next[1] = sqrtf(squares / steps), next[2] = changes / (steps - 1);
        next[3] = low, next[4] = high;
    }
    int best = forest_predict(features, next - features);
    for (int i = 0; i < FEDSIFT_OUTPUTS; i++) probabilities[i] = i == best;
    return 0;
}
"""


def features(inputs: list[Array]) -> Array:
    values = np.concatenate(inputs, axis=2)
    changes = np.abs(np.diff(values, axis=1)).mean(axis=1)
    statistics = [values.mean(axis=1), values.std(axis=1), changes, values.min(1), values.max(1)]
    return np.stack(statistics, axis=2).reshape(len(values), -1)


def fitted(inputs: list[Array], classes: Array) -> RandomForestClassifier:
    """Its size is chosen on the training samples."""
    sizes = {"n_estimators": [10, 30], "max_depth": [6, 10]}
    search = GridSearchCV(RandomForestClassifier(random_state=0), sizes, cv=3)
    return search.fit(features(inputs), classes).best_estimator_


def write(forest: RandomForestClassifier, source: Path) -> list[str]:
    """Put it behind the header of `source`. Returns the options that it compiles with."""
    import emlearn

    converted = emlearn.convert(forest, method="inline", dtype="float")
    converted.save(file=str(source.with_name("forest.h")), name="forest")
    source.write_text(_WRAPPER)
    return ["-I", emlearn.includedir]
