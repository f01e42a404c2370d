"""Telling that a sample is unlike what a model learned from: the unfamiliar flag, and anomalies.

detector.py      the test, for one modality
fitting.py       its Gaussian, and rough limits
calibration.py   limits for a stated rate of false alarms
causes.py        which channel is off, and whether it drifted there
"""
