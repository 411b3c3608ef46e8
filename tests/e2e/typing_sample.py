"""Checked by `test_typing.py`. Strict mypy fails on an ignore that is not needed."""

from typing import assert_type

from ordoq_django import Job, Retry, ordoq_task


@ordoq_task
def format_user_id(user_id: int) -> str:
    return str(user_id)


@ordoq_task(preset="email")
async def send_email(*, to: str) -> int:
    return len(to)


def mark_failed(error: BaseException) -> None: ...


@ordoq_task(cron="0 3 * * *", retry_on=(OSError, KeyError), on_failure=mark_failed)
def run_nightly_job() -> None:
    raise Retry(after="5m")


async def check_types() -> None:
    assert_type(format_user_id(1), str)
    assert_type(format_user_id.using(delay=1).enqueue(1), Job[str])
    assert_type(await send_email(to="a"), int)
    assert_type(send_email.enqueue(to="a").result(), int)
    assert_type(await (await send_email.aenqueue(to="a")), int)

    format_user_id.enqueue("1")  # type: ignore[arg-type]
    format_user_id.using(name="n").enqueue()  # type: ignore[call-arg]
    format_user_id.using(dealy=1)  # type: ignore[call-arg]
    await send_email.aenqueue(to=1)  # type: ignore[arg-type]
    assert_type(run_nightly_job.using(name="n", on_duplicate="replace").enqueue().retries_left, int)
    run_nightly_job.using(retry_on=lambda error: error.errno == 1)
    run_nightly_job.using(on_duplicate="replce")  # type: ignore[arg-type]
    run_nightly_job.using(retry_on=1)  # type: ignore[arg-type]
    run_nightly_job.using(every=60)  # type: ignore[call-arg]
    ordoq_task(delay=1)  # type: ignore[call-overload]
