"""sift beside the tools that a user would try first, on data that it was not developed on."""
