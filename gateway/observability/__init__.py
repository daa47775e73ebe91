"""Metrics, the request log, traces and the inspector."""
