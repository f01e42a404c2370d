"""From bytes to cells, pixels and sound."""
