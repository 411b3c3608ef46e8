import dataclasses
import json
import os

from django.core.mail import send_mail
from django.http import HttpResponse, JsonResponse
from django.urls import path
from django.utils import timezone, translation

import ordoq_django as ordoq

from . import tasks


def enqueue_jobs(request):
    """Enqueue the jobs that `SubprocessProject.enqueue()` describes in `parameters`."""
    parameters = json.loads(request.GET["parameters"])
    if file_name := parameters["hold"]:
        tasks.append_log_line("request in flight")
        tasks.wait_for_file(file_name)
    task = getattr(tasks, parameters["task"]).using(**parameters["options"])
    with translation.override("fr"), timezone.override("Asia/Tokyo"):
        jobs = [task.enqueue(label, **parameters["kwargs"]) for label in parameters["labels"]]
    return JsonResponse({"pid": os.getpid(), "ids": [job.id for job in jobs[:100]]})


def send_test_mail(request, subject):
    return HttpResponse(str(send_mail(subject, "Body", None, ["to@example.com"])))


def look_up_job(request, job_id):
    return JsonResponse({"pid": os.getpid(), **dataclasses.asdict(ordoq.lookup(job_id))})


def render_metrics(request):
    from prometheus_client import CollectorRegistry, generate_latest

    from ordoq_django.contrib.prometheus import OrdoqCollector

    registry = CollectorRegistry()
    registry.register(OrdoqCollector())
    return HttpResponse(generate_latest(registry))


urlpatterns = [
    path("", lambda request: JsonResponse({"pid": os.getpid()})),
    path("enqueue", enqueue_jobs),
    path("lookup/<job_id>", look_up_job),
    path("mail/<subject>", send_test_mail),
    path("metrics", render_metrics),
]
