"""One image, in depth."""
