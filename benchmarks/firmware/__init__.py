"""Models in C, on this machine and on an emulated Cortex-M4."""
