"""Which run is this? An integration's script need not say, so each run is known by what it is."""
