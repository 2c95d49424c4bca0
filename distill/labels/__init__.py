"""Pseudo-labeling, pair filtering and the built-in vocabulary."""
