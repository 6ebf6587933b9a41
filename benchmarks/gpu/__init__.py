"""Fissure on a GPU, within ten minutes. See `python -m benchmarks.gpu --help`."""
