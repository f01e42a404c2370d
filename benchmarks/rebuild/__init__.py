"""Trying to rebuild rows, windows and images from all that a coordinator receives."""
