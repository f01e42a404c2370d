"""Grouping, selection and averaging as pure functions of arrays."""
