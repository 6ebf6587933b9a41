"""What bootstrap.py decides. It runs on any Python from 3.8, with the standard library alone."""
