"""One audit on two versions of a model, side by side."""
