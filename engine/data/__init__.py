"""Reading image collections into image sets."""
