"""Defended models, and every defence against every kind of input."""
