"""Converts jobs to JSON-compatible data for another process, and back."""
