"""Questions about one image, and tries with changes to it."""
