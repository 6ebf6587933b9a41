"""Draws results as HTML, PDF, PNG and SVG. It knows neither the methods nor the project."""
