"""Wiring: the command line, the stages in order, and the packaged recipes."""
