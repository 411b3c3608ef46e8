import csv

from django.conf import settings
from django.core.mail import send_mail
from django.db.models import F
from django.utils import timezone

from ordoq_django import Fail, current_job, ordoq_task, progress, sleep

from .models import Member, Work

EXPORT_PAGES = 50
PARTNER_CALLS = 10


def set_status(work_id: int, status: str) -> None:
    Work.objects.filter(pk=work_id).update(status=status)


def record_failure(error: BaseException, work_id: int, *_: object) -> None:
    set_status(work_id, f"Failed: {error}")


def increment_count(work_id: int) -> int:
    Work.objects.filter(pk=work_id).update(count=F("count") + 1)
    return Work.objects.get(pk=work_id).count


@ordoq_task(preset="email", on_failure=record_failure)
def send_welcome(work_id: int, member_id: int) -> None:
    address = Member.objects.get(pk=member_id).email
    if address.endswith(".invalid"):  # Simulates a permanent rejection.
        raise Fail(f"there is no mailbox {address}")
    send_mail("Welcome", "Thanks for signing up.", "hello@example.com", [address])
    set_status(work_id, f"Sent the welcome mail to {address}")


@ordoq_task(preset="webhook", on_failure=record_failure)
def call_webhook(work_id: int) -> None:
    """Simulate a service that fails the first two attempts."""
    attempt = current_job().attempts
    if attempt < 3:
        set_status(work_id, f"Attempt {attempt} failed")
        raise ConnectionError("the service is down")
    set_status(work_id, f"Delivered on attempt {attempt}")


@ordoq_task(preset="report", on_failure=record_failure)
def build_report(work_id: int) -> None:
    set_status(work_id, "Running")
    sleep(5)  # Simulates slow queries. Unlike time.sleep(), a cancel ends it.
    set_status(work_id, f"Finished. Members: {Member.objects.count()}")


def get_export_path(work_id: int):
    return settings.DATA_DIR / f"export-{work_id}.csv"


@ordoq_task(preset="report", store="always", retry=3, on_failure=record_failure)
def export_csv(work_id: int) -> None:
    set_status(work_id, "Running")
    partial_path = get_export_path(work_id).with_suffix(".part")
    try:
        with partial_path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["number", "square"])
            for page in range(EXPORT_PAGES):
                writer.writerows((n, n * n) for n in range(page * 100, (page + 1) * 100))
                sleep(0.1)
                progress(page + 1, EXPORT_PAGES)
        partial_path.rename(get_export_path(work_id))
    finally:
        partial_path.unlink(missing_ok=True)
    set_status(work_id, "Ready")


@ordoq_task
def remind(work_id: int) -> None:
    set_status(work_id, f"Reminded you at {timezone.localtime():%H:%M:%S %Z}")


@ordoq_task(on_failure=record_failure)
def import_prices(work_id: int) -> None:
    """Simulate a bug that is fixed before the job is retried."""
    if increment_count(work_id) == 1:
        raise ValueError("the price list has no header")
    set_status(work_id, "Imported")


@ordoq_task(preset="partner")
def call_partner(work_id: int) -> None:
    set_status(work_id, f"Made {increment_count(work_id)} of {PARTNER_CALLS} calls")


@ordoq_task(every="30s")
def count_members() -> None:
    status = f"Members at {timezone.localtime():%H:%M:%S %Z}: {Member.objects.count()}"
    Work.objects.update_or_create(card="schedule", token="", defaults={"status": status})
