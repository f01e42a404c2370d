"""The two papers' tables, ablations and curves, on data and networks that fit two cores."""
