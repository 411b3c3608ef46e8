"""The admin page. Add "ordoq_django.contrib.admin" to INSTALLED_APPS."""
