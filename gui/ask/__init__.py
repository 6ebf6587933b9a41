"""Asks the model about one image."""
