"""Sends jobs to other engines through `django.tasks`."""
