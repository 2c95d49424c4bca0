"""Compute, store and look up the teacher's embeddings."""
