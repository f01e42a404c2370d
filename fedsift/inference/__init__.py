"""Using a saved model on new data."""
