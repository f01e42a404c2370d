"""sift, the default strategy: one exchange of sums, and rounds only while they help.

strategy.py    the hooks, and which method serves which terms
methods.py     what sites tell, and what follows from it, at each level of privacy
statistics/    the sums themselves
estimators/    from sums to groups, priors and a site's model
config.py      every tuned constant, with its reason
"""

from strategies.sift.strategy import Sift

__all__ = ["Sift"]
