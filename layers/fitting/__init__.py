"""The numerical methods that fit and prune the families' weights."""
