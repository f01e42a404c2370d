"""Scripts that measure the figures in docs/benchmarks.md. Run them from the checkout's root."""
