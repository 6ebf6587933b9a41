"""Runs the tests and builds the app as on Windows, on a Linux computer, with Wine."""
