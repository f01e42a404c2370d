"""Embedders, encoders and fusion. Only `pretrained`, `precision` and the networks need torch."""
