"""Deciding what a site's files and columns are, and making samples of them."""
