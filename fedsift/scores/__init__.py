"""Scores that add up over sites: what each site sums of its test samples, and what follows."""
