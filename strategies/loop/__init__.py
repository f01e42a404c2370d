"""The one round loop that every strategy runs on."""
