"""The sums that sift rests on: a site's own, and those that can be masked or noised."""
