import secrets
import shlex
import sys
from contextlib import suppress

from django import forms
from django.conf import settings
from django.db import transaction
from django.http import FileResponse, Http404, JsonResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache

from ordoq_django import GateClosed, JobNotFound, Overloaded, ShuttingDown, lookup

from . import tasks
from .models import Member, Work

BUTTONS = {
    "webhook": tasks.call_webhook,
    "report": tasks.build_report,
    "export": tasks.export_csv,
    "reminder": tasks.remind.using(delay=15),
    "import": tasks.import_prices,
}
CARDS = ("mail", *BUTTONS, "partner", "schedule")


class SignUpForm(forms.ModelForm):
    class Meta:
        model = Member
        fields = ["email"]
        error_messages = {"email": {"unique": "That address has signed up already."}}

    def clean_email(self):
        return self.cleaned_data["email"].lower()


@never_cache
def home(request):
    card = request.POST.get("card")
    form, errors = SignUpForm(request.POST if card == "mail" else None), {}
    if card in CARDS[:-1]:
        try:
            start_work(card, request.POST.get("token", ""), form)
            return redirect(f"{reverse('home')}#{card}")
        except forms.ValidationError as error:
            errors[card] = " ".join(error.messages)
        except (GateClosed, Overloaded, ShuttingDown) as error:
            errors[card] = f"Refused. {error}"
    command = [sys.executable, str(settings.BASE_DIR.parent / "manage.py"), "ordoq_status"]
    context = {
        "address": form["email"].value() or "",
        "errors": errors,
        "token": secrets.token_hex(16),
        "command": shlex.join(command),
        "password_file": settings.PASSWORD_FILE,
    }
    return render(request, "demo/home.html", context)


@transaction.atomic  # The jobs start at the commit, and a rejection rolls everything back.
def start_work(card, token, form):
    work, is_new = Work.objects.get_or_create(card=card, token=token)
    if not is_new:
        return
    if card == "mail":
        if not form.is_valid():
            raise forms.ValidationError(form.errors["email"])
        job = tasks.send_welcome.enqueue(work.pk, form.save().pk)
    elif card == "partner":
        *_, job = [tasks.call_partner.enqueue(work.pk) for _ in range(tasks.PARTNER_CALLS)]
    else:
        job = BUTTONS[card].enqueue(work.pk)
    Work.objects.filter(pk=work.pk).update(job_id=job.id)


@never_cache
def results(request):
    newest = {card: Work.objects.filter(card=card).order_by("-pk")[:8] for card in CARDS}
    return JsonResponse({card: [*map(describe_work, works)] for card, works in newest.items()})


def describe_work(work):
    line = {"id": work.pk, "text": work.status}
    if work.status == "Ready":
        return line | {"link": ["Download", reverse("export", args=[work.pk])]}
    with suppress(JobNotFound):
        job = lookup(work.job_id)  # Asks the job's process, or else the store.
        if job.state == "failed":
            url = reverse("admin:ordoq_django_storedjob_change", args=[job.id])
            line["link"] = ["See it in the admin", url]
        elif job.state in ("cancelled", "dropped"):
            line["text"] = job.state.capitalize()
        elif job.state == "running":
            line["progress"] = job.progress
    return line


def export(request, work_id):
    try:
        file = tasks.get_export_path(work_id).open("rb")
    except OSError:
        raise Http404 from None
    return FileResponse(file, as_attachment=True, filename="export.csv")
