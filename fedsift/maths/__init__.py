"""Pure functions of arrays: labels, scores, intervals and the codec."""
