"""A run's weights as files that other programs open."""
