"""Serve an export or an index over the network."""
