"""Tools for building and checking Fissure. Without this file, an installed `scripts` would win."""
