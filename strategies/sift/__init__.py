"""sift, the default strategy: one exchange of sums, and rounds only while they help.

    site          sums.contribute      class means and their scatter, in the frame's space
    coordinator   sums.Totals          adds them up; groups.py finds which sites are alike
                  pooling.pooled       for each site, what all the others' sums say
    site          posterior.py         that, updated by the site's own samples
                  unlabelled.py        and by its unlabelled ones, if that helps
    both          trials.py            sites rehearse the choices, and the best is used everywhere

`strategy.py` has the two halves, and `fedsift/models/sift.py` what is saved.
"""

from strategies.sift.strategy import Sift

__all__ = ["Sift"]
