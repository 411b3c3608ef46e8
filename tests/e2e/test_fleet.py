"""Schedules, rates and names across six server processes.

python -m tests.e2e.test_fleet     # Runs at full size and prints the measurements.
"""

import contextlib
import http.server
import itertools
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.chaos import SERVICES
from tests.e2e.store.test_resumed import install_scheduled_app
from tests.support import wait_until
from tests.support.fleet import Fleet
from tests.support.project import SubprocessProject
from tests.support.store import fetch_job_rows, use_store


def configure_project(project, database=None):
    use_store(project, database).configure(ROOT_URLCONF="tests.project.fleet_urls")
    return project


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def project(request, project):
    server = request.param != "sqlite" and request.getfixturevalue(request.param)
    return configure_project(project, server and server.create_database())


def check_occurrences(project, restart_count):
    """Return how many occurrences ran, were interrupted by SIGKILL, and were skipped."""
    install_scheduled_app(project, "every=2")
    project.set_store_intervals(lease=3)
    project.configure(ORDOQ_POLL_INTERVAL=1)
    fleet = Fleet(project)
    for _ in range(restart_count):
        time.sleep(fleet.random.uniform(1, 3))
        fleet.restart_random_server()
    stopped_at = time.time()

    def fetch_finished_rows():
        occurrences = sorted(fetch_job_rows(project).values(), key=lambda row: row["due_at"])
        occurrences = [row for row in occurrences if row["due_at"] < stopped_at]
        return all(row["ended_at"] for row in occurrences) and occurrences

    occurrences, run_counts, skipped_count = (
        wait_until(fetch_finished_rows),
        Counter(project.completed_labels),
        0,
    )
    assert len(occurrences) > 1
    for earlier, later in itertools.pairwise(occurrences):
        assert later["due_at"] > earlier["due_at"] and later["due_at"] % 2 == 0
        # An occurrence between the two may be skipped only if it was due before `earlier` ended.
        assert later["due_at"] - 2 <= earlier["ended_at"] + 0.5
        skipped_count += (later["due_at"] - earlier["due_at"]) // 2 - 1
    for row in occurrences:
        assert run_counts[row["id"]] == 1 or (
            run_counts[row["id"]] == 0 and "ProcessDied" in row["errors"]
        )
    run_count = sum(run_counts[row["id"]] for row in occurrences)
    return run_count, len(occurrences) - run_count, skipped_count


def test_schedule_runs_each_occurrence_once_across_restarts_and_kills(project):
    check_occurrences(project, restart_count=5)


class RateLimitedServer(http.server.ThreadingHTTPServer):
    """An HTTP API that accepts at most ten calls in any one-second window."""

    request_queue_size = 100

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RateLimitedHandler)
        self.accepted, self.rejected_count, self.lock = [], 0, threading.Lock()

    def admit_call(self, label):
        with self.lock:
            now = time.monotonic()
            is_over_limit = len(self.accepted) >= 10 and now - self.accepted[-10][0] < 1
            if is_over_limit:
                self.rejected_count += 1
            else:
                self.accepted.append((now, label))
        return not is_over_limit


class RateLimitedHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200 if self.server.admit_call(int(self.path[1:])) else 429)
        self.send_header("Retry-After", "1")
        self.end_headers()


def make_calls(project, rate, count):
    project.configure(ORDOQ_PRESETS={"partner": {"rate": rate}})
    with RateLimitedServer() as partner, contextlib.ExitStack() as stack:
        threading.Thread(target=partner.serve_forever).start()
        stack.callback(partner.shutdown)
        fleet = Fleet(project)
        with ThreadPoolExecutor(6) as pool:
            paths = [f"/order/{partner.server_port}/{first}" for first in range(0, count, 10)]
            list(pool.map(fleet.send_request, paths))
        wait_until(lambda: len(project.completed_labels) == count // 10)
        partner.accepted_before_unlimited_jobs_finished = len(partner.accepted)
        for fraction in (0.5, 1):
            wait_until(lambda fraction=fraction: len(partner.accepted) >= count * fraction)
    assert sorted(label for _, label in partner.accepted) == list(range(count))
    return partner


def test_rate_limit_is_enforced_across_servers(project):
    """The bounds are loose, because exact rates need an idle machine. `main()` measures them."""
    partner = make_calls(project, "5/s", 40)
    assert partner.accepted[-1][0] - partner.accepted[0][0] > 39 / 5 - 1
    assert partner.accepted_before_unlimited_jobs_finished < 40


def test_calls_rejected_with_429_are_all_retried(project):
    assert make_calls(configure_project(project), "100/s", 60).rejected_count > 0


def check_saves(project, save_count):
    project.run_script("for _ in range(5): tasks.Row.objects.create(label='0')")
    fleet, rng = Fleet(project), random.Random(1)
    saves = [(rng.randint(1, 5), rng.choice((0, 0.01, 0.05, 0.3))) for _ in range(save_count)]

    def save_row(pk, delay):
        time.sleep(delay)
        fleet.send_request(f"/save/{pk}")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(save_row, *zip(*saves, strict=True)))
    for server in fleet.servers:
        server.terminate()
        server.wait()
    wait_until(
        lambda: (
            project.manage("ordoq_worker", "--burst")
            and all(row["ended_at"] for row in fetch_job_rows(project).values())
        )
    )
    indexed = [[int(field) for field in line.split()[1:]] for line in project.execution_log]
    for pk, latest_version in Counter(pk for pk, _ in saves).items():
        versions = [version for indexed_pk, version in indexed if indexed_pk == pk]
        assert versions == sorted(versions) and versions[-1] == latest_version
    return len(indexed)


def test_concurrent_saves_index_latest_row_version(project):
    assert check_saves(project, 150) < 150


def measure_rate(project):
    partner = make_calls(project, "10/s", 300)
    utilization = 299 / 10 / (partner.accepted[-1][0] - partner.accepted[0][0])
    return f"{partner.rejected_count} rejected, {utilization:.1%} of the rate used"


def main():
    checks = {
        "300 calls": measure_rate,
        "occurrences that ran, were killed, were skipped": lambda project: check_occurrences(
            project, 25
        ),
        "jobs for 1,500 saves": lambda project: check_saves(project, 1500),
    }
    for (name, service), (description, check) in itertools.product(
        SERVICES.items(), checks.items()
    ):
        with service() as server, tempfile.TemporaryDirectory(prefix="ordoq-") as directory:
            with contextlib.redirect_stdout(None), SubprocessProject(Path(directory)) as project:
                result = check(configure_project(project, server and server.create_database()))
            print(f"{name}, {description}: {result}", flush=True)


if __name__ == "__main__":
    main()
