"""Applying a plan: from parsed files to samples."""
