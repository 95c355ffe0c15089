"""Feature extraction: list the images, crop each face, run the model, and write the features to a packed file."""
