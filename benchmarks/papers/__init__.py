"""Runs the papers' presets on real data, and writes docs/papers.md."""
