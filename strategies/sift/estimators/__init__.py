"""From sums to models.

both          sums.py          class counts, means and scatter, of a site and over sites
coordinator   groups.py        which sites are alike
              pooling.py       for each site, what all the others' sums say
site          posterior.py     that, updated by the site's own samples
              site_model.py    checked on held-out samples; weighing.py sets the weights
              unlabelled.py    and moved by unlabelled samples, if that helps
              learner.py       all of it as a model
both          tuning.py        sites try the choices, and the best is used everywhere
"""
