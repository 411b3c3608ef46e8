"""Inspection and control of jobs, for the API, the commands, the admin and the exporter."""
