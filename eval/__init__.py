"""Metrics, latency and the report. Models appear here only as `Encoder`s."""
