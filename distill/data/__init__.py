"""Read, validate, hash and split image-text datasets."""
