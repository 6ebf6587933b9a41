"""Writing a model to a file that other software reads."""
