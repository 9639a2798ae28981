"""A model's graphs as plain Python, and the order in which their nodes run."""
