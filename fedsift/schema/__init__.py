"""Laying different sites' data over each other: shapes, columns and scales."""
