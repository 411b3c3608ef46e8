from django.db import models


class Row(models.Model):
    label = models.TextField()

    def __str__(self):
        return self.label
