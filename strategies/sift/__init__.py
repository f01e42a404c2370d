"""sift, the default strategy."""

from strategies.sift.strategy import Sift

__all__ = ["Sift"]
