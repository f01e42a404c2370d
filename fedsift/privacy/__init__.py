"""What hides a site's sums: masks that cancel, noise, and the keys and accounts behind them."""
