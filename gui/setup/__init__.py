"""The first step: what was understood of the model and the images."""
