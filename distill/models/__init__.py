"""Tower base classes, model downloads and loading utilities."""
