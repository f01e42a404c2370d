"""`effects=true`: a table's plain regression, as it would be fitted to the pooled complete rows.

It is logistic, linear or Cox's, with no curves or penalty. Each site has an intercept or a baseline
hazard of its own, which it profiles out, so that only the slopes' derivatives leave.
"""

from strategies.effects.results import fitted
from strategies.effects.steps import numbers_sent, statistics, table_in

__all__ = ["fitted", "numbers_sent", "statistics", "table_in"]
