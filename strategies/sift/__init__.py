"""sift, the default strategy: one exchange of sums, and rounds only while they help.

    site          sums.Sums            class means and their scatter, in the frame's space
    coordinator   sums.Totals          adds them up; groups.py finds which sites are alike
                  pooling.pooled       for each site, what all the others' sums say
    site          posterior.py         that, updated by the site's own samples
                  knowledge.py         checked on held-out samples; weighing.py sets the weights
                  unlabelled.py        and moved by unlabelled samples, if that helps
    both          trials.py            sites rehearse the choices, and the best is used everywhere

`strategy.py` is the coordinator's half. `recipe.py` and `learner.py` are the site's, and
`fedsift/models/sift.py` is what it saves.
"""

from strategies.sift.strategy import Sift

__all__ = ["Sift"]
