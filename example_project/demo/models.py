from django.db import models


class Member(models.Model):
    email = models.EmailField(unique=True)


class Work(models.Model):
    """One form submission and the status of its job, which survive a restart."""

    card = models.CharField(max_length=20)
    token = models.CharField(max_length=64)  # Deduplicates a form that is submitted twice.
    job_id = models.CharField(max_length=64, blank=True)
    status = models.TextField(default="Waiting")
    count = models.IntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["card", "token"], name="once_a_form")]
