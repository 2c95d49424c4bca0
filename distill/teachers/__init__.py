"""Frozen teachers, with one module for each back end."""
