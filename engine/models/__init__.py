"""Reading model files into a Classifier."""
