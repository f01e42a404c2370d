"""A standing federation: sift's one exchange, kept up to date by sites that visit when they can."""
