"""Converts the queue's events into log records and signals."""
