"""Metrics computed from scores or counts, in pure NumPy."""
