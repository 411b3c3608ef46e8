"""A URLconf whose view and task each read and then write in one transaction."""

from django.contrib.auth.models import Group
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from ordoq_django import ordoq_task


@ordoq_task
@transaction.atomic
def create_job_group(name):
    Group.objects.exists()
    Group.objects.create(name=f"job-{name}")


@transaction.atomic
def create_group(request, name):
    Group.objects.exists()
    Group.objects.create(name=name)
    create_job_group.enqueue(name)
    return HttpResponse()


urlpatterns = [path("<name>", create_group)]
