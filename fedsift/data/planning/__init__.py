"""Deciding what each file and column is. Every guess is made here, and written down as a plan."""
