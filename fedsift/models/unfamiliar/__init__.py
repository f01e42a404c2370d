"""Telling that a sample is unlike what a model learned from, one modality at a time."""
