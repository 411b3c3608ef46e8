"""Results and signals for Ordoq as a `django.tasks` backend."""
