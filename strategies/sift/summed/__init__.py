"""sift with a secure sum or with noise: nothing leaves a site but its part of a few sums."""
