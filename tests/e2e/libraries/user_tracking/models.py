from auditlog.registry import auditlog
from django.db import models
from simple_history.models import HistoricalRecords


class Note(models.Model):
    text = models.TextField()
    history = HistoricalRecords()


auditlog.register(Note)
