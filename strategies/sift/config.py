"""Every tuned constant of sift, with its reason.

Those of the pieces that other strategies use too stand beside their code, in `fedsift.models` and
`fedsift.schema.frame`.
"""

import math
from typing import NamedTuple

import numpy as np

# ---- Groups: estimators/groups.py ----

GROUP_GAIN = 0.35
"""The share of the variance between sites that groups must explain to be worth their cost."""
SMALLEST_GROUP = 3
"""Two sites are easily alike by chance. A federation too small for two such groups allows pairs."""
CHANCE_DRAWS = 39
CHANCE_QUANTILE = 0.9
"""Groups must beat this quantile of the same search on so many draws of noise."""
CHANCE_SITES = 64
"""The most sites in each draw. Chance explains less of more sites, so this favours one group."""
REASSIGNMENTS = 3
"""Passes that move each site to the group that fits it best. Few sites move after the first."""

# ---- Pooling sites' sums: estimators/sums.py, estimators/pooling.py ----

HALF_TRUST = 20.0
"""Between sites, a class mean of n samples counts as n / (n + HALF_TRUST) of an observation. So a
mean of few samples counts little, and no site outweighs the others."""
FEDERATION_AS_SITES = 2.0
"""What the whole federation's class mean is worth, in sites of one's own group."""
BETWEEN_RANK = 96
BETWEEN_RANK_PER_MEAN = 1.5
"""The most directions in which sites differ that are sent, and the most for each site's class mean
beyond the first. More would cost bytes and hold only noise."""
LEAST_BETWEEN = 0.02
"""The share of the covariance between sites that stays, though sampling noise could explain all."""

# ---- A site's Gaussian: estimators/posterior.py ----

SHRINKAGE = 0.02
HARDNESS = 0.1
"""W's diagonal grows by SHRINKAGE + HARDNESS * (variance within / between classes) * width / n.
The closer the classes lie, the more of what separates their means is sampling noise."""
LEAST_RELEVANCE = 0.02
"""That growth is divided by the root of: this, plus a dimension's Fisher ratio over the mean."""
MULTI_LABEL_SHRINKAGE = 0.1
MULTI_LABEL_POWER = 1.5
"""With several labels W holds the signal too. Its shrinkage grows by this power of width / n."""
MULTI_LABEL_WEIGHT = 3.0
"""That also makes the scores smaller, so they are scaled up to suit the same sharpnesses."""
LOCAL_SCATTER = 0.5
LOCAL_SCATTER_HALF = 100.0
"""The weight of the site's own scatter in W rises to the first, and is half that at the second's
degrees of freedom. A site's samples vary in its own way, but few cannot show how."""
BETWEEN_SCALE = 0.7
BETWEEN_FLOOR = 8.0
"""B is scaled by the first. The second, over B's degrees of freedom, is added to every direction as
a share of the mean, since few sites show few of the ways in which sites can differ."""
SITE_OFFSET = 0.3
"""The share of B that is common to a site's classes."""
CORRELATED = 0.2
NEIGHBOURS = 1.2
"""The share of B that more samples do not average out, as they come from a few sessions. It grows
by the second over their number, since very few are often from one moment."""
TAIL = 0.3
"""Student's degrees of freedom per dimension. Heavy tails keep one modality from ruling alone."""
VOLUME = 0.25
"""The share of the log-determinant that counts, since most dimensions hold only noise."""

# ---- A table's additive model: estimators/additive.py, descent.py, statistics/additive.py ----


class Plan(NamedTuple):
    rows: int
    """That the federation must have for each coefficient."""
    knots: tuple[float, ...]
    """Where columns may bend, in deviations."""
    gradients: int
    """The most that are summed."""


_FIVE_KNOTS = (-1.0, -0.5, 0.0, 0.5, 1.0)
_QUARTILES = (-0.67, 0.0, 0.67)
PLANS = (
    Plan(80, _FIVE_KNOTS, 16),
    Plan(80, _FIVE_KNOTS, 10),
    Plan(40, _QUARTILES, 10),
    Plan(40, _QUARTILES, 6),
    Plan(10, (), 6),
)
"""The quartiles are a normal's. The true ones would cost an exchange, and fit no better."""
LAST_PLANS = (Plan(2, (), 6), Plan(2, (), 4), Plan(2, (), 3))
"""For regression and survival, which have no other shared model to fall back on."""
MOST_TERMS = 320
ADDITIVE_SHARE = 0.5
SCATTER_SHARE = 0.25
"""Of the numbers that may leave of a table, the most for this model and for the scatter."""
KEPT_FOR_ERRORS = 7
KEPT_FOR_HAZARD = 40
"""Regression and survival send no class sums, so the model may take all but these."""
SMALL_SITE = 0.75
"""The plan must suit a site with this share of the mean site's rows."""
FEW_GRADIENTS = 3
"""In visits and under noise, where each costs more and their number must be fixed."""
LEAST_GAIN = 0.005
"""It has settled when a step promises less log-likelihood than this for each coefficient. To
estimate one at all costs a half."""
LONGEST_STEP = 2.0
"""The root mean square by which a step may move the scores. It is halved after a bad step."""
USUAL_PENALTY = 10.0
LEAST_PENALTY = 0.1
"""The precision of a coefficient's prior until the evidence has revised it, and the intercept's."""
LEAST_DISPERSION = 1e-3
"""The least share of a label's variance that is taken to be noise, so that a penalty remains."""
UNSEEN_CURVATURE = 0.5
"""The least curvature that is assumed of the rows of sites that are too small to send theirs."""
OWN_STEPS = 30
"""The most that a site takes on its own rows, for the federation to start from."""
INTERCEPT_PENALTY = 0.01
INTERCEPT_STEPS = 20
"""For each row, on a site's own intercept, so that those average to zero over the rows; and the
most Newton steps that find it."""
MOST_LOSS = 5.0
NOISY_GAPS = 0.8
CLEAR_CHANGE = 4.0
"""Under noise: the most that a row's loss counts as, the share of rows under which a column has
gaps, and the noise's deviations by which two gradients must differ."""

# ---- Regression and survival at a site: estimators/outcome_learner.py ----

WIDEST_AMOUNT = 3.0
"""A label whose deviation is over this many times its mean is taken to be no amount."""
LOG_LINK_GAIN = 0.005
ROWS_PER_TERM = 5
"""A table's terms multiply if that takes this share off the squared error of the sites' own fits.
A site has a say if it has so many rows for each term."""
LEAST_SITE_VARIANCE = 0.002
"""Of the errors' variance, the least that is taken to lie between sites."""
FEWEST_FOR_OWN = 15
"""The patients that a site needs for a model of its own."""
STACKING_PULL = 30.0
"""What the usual weights of experts and branches are worth, in squared errors."""
INTERVAL_SAMPLES = 40.0
GROWTH_SAMPLES = 100.0
"""What the federation's intervals are worth beside a site's errors, and what an even width is."""
BASELINE_EVENTS = 10.0
BASELINE_KNOTS = 40
"""What the federation's baseline hazard is worth in events, and the most knots of a site's own."""

# ---- Sites whose labels are wrong: estimators/agreement.py, estimators/additive.py ----

LEAST_AGREEMENT = 0.25
SWAPPED = -0.6
CLEAR_DISAGREEMENT = 3.0
"""A site's labels are doubted if it shows less than the first's share of how the others' classes
differ, or less than the second's for two of them; and that by the third's standard errors."""
BY_SWAP = 0.75
"""A swap is blamed only if undoing it gains this share of what any renaming of classes would."""
FEWEST_TO_COMPARE = 3
REFERENCE_SITES = 48
"""Of two sites that disagree, either may be right. More than the second add nothing to a median."""
AGREEMENT_SHRINKAGE = 0.5

# ---- Wide features: estimators/wide.py ----

WIDE_RANK_UP = 8
WIDE_RANK_DOWN = 16
"""The most directions of scatter that a site sends, and gets. More would add little but bytes."""
WIDE_CANDIDATES = 96
WIDE_ROWS = 384
"""About how many of the sites' directions those are chosen from, and the most of a site's own
residuals that count as directions. The work grows with their squares."""
LEAST_CHANCE = 0.005
"""Added to the discriminant's probabilities, so that no odd sample makes it sure and wrong."""
WIDE_CHANCE = 1.5
"""Times what sampling would explain of the gap to the others' means, before its own count."""
WIDE_HALF_TRUST = 3.0
"""With this many samples a site's own mean counts half as much, since they may be neighbours."""

# ---- A site's model: estimators/site_model.py, estimators/weighing.py ----

SHARPNESS = 15.0
"""What a Gaussian's score per dimension is multiplied by, until the trials find better. With fewer
than twice as many dimensions the score is scaled down, to no more than the log-likelihood."""
PSEUDO_COUNT = 0.2
"""Added to a site's count of each class, so that its prior rules out none that others have."""
PRIOR_SAMPLES = 20
"""With several labels, what the federation's rates are worth beside the site's own samples."""
RULED_OUT = -30.0
"""The log prior of a class of which only the name is known. It gets one sample's share instead."""
ABSENCE = 1.5
"""The loss that is charged for each class that a site is taken to lack by more than chance."""
WITHHELD = 3.0
"""Added to the others' count of each class, since they keep small classes to themselves."""
APART = 2.0
"""The standard errors by which a site's own class means must win to be kept as they are."""
LOCAL_WEIGHT = 0.3
LOCAL_WEIGHT_HALF = 10.0
"""Unchecked, the weight of a site's own model rises to the first, and is half that at the second's
samples a class."""
BESIDE_TREES = 2.0
"""The weight of a site's own discriminant beside its trees."""
HELD_OUT_TREES = 16
"""In each fold. They only set a weight."""
WEIGHT_PENALTY = 10.0
WEIGHT_RANGE = 3.0
"""The L2 penalty on the logarithm of each weight over its usual value, and the bound on it."""
ADDITIVE_PENALTY = 150.0
"""That penalty for a table with an additive model, which all sites' rows have calibrated."""
SHIFT_SAMPLES = 10.0
"""What the class prior is worth, in samples, against a shift that cross-validation calls for."""

# ---- Unlabelled samples: estimators/unlabelled.py ----


class EMSchedule(NamedTuple):
    steps: int
    most_samples: float
    """The most that the guesses of one class may count as."""
    refits_covariance: bool


EM_SCHEDULES = (EMSchedule(0, 0, False), EMSchedule(3, 2, False), EMSchedule(5, math.inf, True))
"""From leaving unlabelled samples unused to trusting them fully. Each is best on some data."""
BALANCING_STEPS = 5
"""Of Sinkhorn's scaling. More would force the expected class shares on a site that has others."""

# ---- Tuning by all sites' trials: estimators/tuning.py ----

SHARPNESSES = (0.0, 4.0, 9.0, 15.0, 24.0, 40.0, 70.0, 130.0)
LOCALS = (0.0, 0.25, 0.6)
LINEARS = (0.0, 0.25, 0.5, 0.75, 1.0, 2.0, 4.0)
"""The weights that are tried for the Gaussian, a site's own model and the linear one."""
SHARPNESS_COST = 0.5
"""Added to a mix's loss for each usual weight. With no wrong answer, the sharpest would win."""
MIX_DOUBT = 2.0
LEAST_WEIGHT = 0.06
"""Mixes are averaged, and one counts e times less for this much more loss. An expert that is then
left with less than the second's share of its usual weight is not worth fitting."""
PULLS = (0, 2, 8, 32, 128, 512, 2048)
"""What the federation's class shares may be worth beside a site's labels, in samples."""
LEVEL_PULL = 2.0
"""The strongest pull is taken that is within this loss of the best. Few labels vary by chance."""
TRIED_SHARE = 16
"""Mixes are tried on a sixteenth as many samples as fit into one array."""
LEVEL = 0.01
LEVEL_LOSS = 0.05
"""A schedule is level with using none within these shares of the answers, and of the loss."""
MIXES = ((1.0, 0.0), (1.0, 0.5), (1.0, 1.0), (0.6, 0.5), (0.6, 1.0))
"""Weights of the model from the sums, and of the encoders that rounds train."""
ENCODER_SHARPNESSES = (1.0, 2.0, 4.0, 8.0, 16.0)
"""For a shared model that has only the encoders. A penalised head is less sure than it is right."""
CLEAR_LEAD = 3.0
"""The standard errors by which a mix must beat the first. Several are tried in every round."""
PROGRESS = 0.25
PATIENCE = 3
"""Rounds go on while that lead grows by the first, within as many rounds as the second."""

# ---- Without the sums: estimators/group_means.py ----

MEAN_HALF_TRUST = 5
"""As HALF_TRUST. It is smaller, since these means are only replayed, and no spread is estimated."""

# ---- Under a secure sum: statistics/exact.py ----

OCTAVES = np.arange(-40, 48)
"""The powers of two that a channel's size may have."""
LEADING = 48
"""How sites differ is summed in full for this many of the scatter's leading directions, and for the
rest only along each, which saves most of its bytes."""

# ---- Under noise: statistics/noisy.py, statistics/histograms.py ----

BUDGET_WEIGHTS = {"scales": 15, "reach": 3, "means": 20, "spread": 3, "scatter": 55, "scores": 4}
BUDGET_WEIGHTS |= {"curvature": 6, "gradient": 8}
"""Of the privacy budget. The model rests on the last sums, and the others only find their range."""
MEANS_SHARES = {"counts": 0.15, "sums": 0.85}
SCATTER_SHARES = {"counts": 0.05, "sums": 0.5, "products": 0.45}
"""How a statistic's budget is shared out within a modality. Counts are few numbers, and large."""
CLEAR_CLASS = 3.0
"""Deviations of the noise by which a class must be counted, to have a mean."""
ASSUMED_BETWEEN = 0.5
ASSUMED_SAMPLES = 100.0
ASSUMED_SITES = 15.0
"""Noise hides how sites differ. So this share of the spread is taken to lie between them, and the
totals are worth this many samples for the covariance, and this many sites for a mean."""
LEAST_LOST_VARIANCE = 0.1
"""The share of the squared radius that is left to the directions that noise hides."""
CLEAR_BIN = 4.5
FAINT_BIN = 2.0
"""Deviations of the noise by which a bin must stand out: among all bins, and near a clear one."""
NEAR_BINS = 8
"""So many bins below the largest clear one are near it."""
BIN_WINDOWS = (1, 3, 7)
"""Values may be spread thinly, so runs of this many bins are tried together too."""
BIN_DEVIATION = 0.1
"""Of the values within a bin, as a share of its middle."""
LARGEST_CATEGORY = 0.9
"""The most that a category's share is taken to be, since noise may have hidden the others."""

# ---- Anomalies ----

BORROWED = 20.0
"""What the fleet's covariance is worth beside a site's own samples."""
NORMAL_SHRINKAGE = 0.02
NORMAL_HARDNESS = 0.1
"""The correlations' diagonal grows by the first, plus the second times dimensions per sample."""
QUIETEST = 1000.0
"""A channel that has not moved yet has at least the fleet's variance over this."""
UNSEEN_RANGE = 0.03
"""A site with few samples may yet wander by this share of the variance between sites."""
LEAST_SPREAD = 0.25
"""Sites' means vary by at least this share of the noise, also in directions that few sites show."""
NORMAL_FOLDS = 8
"""With fewer, a held-out model has too few of the samples, and the limits come out too wide."""
