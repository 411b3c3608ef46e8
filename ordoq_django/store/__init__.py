"""Persists jobs that are older than one second in the project's database."""
