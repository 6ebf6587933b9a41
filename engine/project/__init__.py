"""The project file, and everything that goes into or comes out of it."""
