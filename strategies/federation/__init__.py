"""The two schedulers, which decide when sites are asked, and the outputs that both write.

cohort.py   sites that are online together. summing.py sums each statistic over them
visits.py   sites that come in turn. visit.py is one visit, and members.py what they leave
"""
