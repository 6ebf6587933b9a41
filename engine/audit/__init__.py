"""Plans made of other methods, their verdict and their report."""
