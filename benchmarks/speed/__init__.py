"""Fissure against its peers, in one run. See `python -m benchmarks.speed --help`."""
