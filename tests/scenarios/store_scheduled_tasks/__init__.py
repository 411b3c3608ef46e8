"""Modules that define scheduled tasks. Tests copy them to the `tasks.py` of an app."""
