"""Three servers under load, stopped, killed, frozen and cut off from their database at random.

    python -m tests.chaos --database postgresql --seconds 1800 --lease 30

Everything is counted from what the views and the jobs wrote to the project's execution log.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
import urllib.parse
from collections import Counter
from pathlib import Path

from tests.support.project import SubprocessProject
from tests.support.services import MariaDB, Postgres, find_free_port
from tests.support.store import SERVER, fetch_job_rows, use_store

PERSISTED_AFTER = 2.0
SERVICES = {"postgresql": Postgres, "mariadb": MariaDB, "sqlite": contextlib.nullcontext}


class Chaos:
    def __init__(self, project, database, lease, seed):
        self.project, self.database, self.lease = project, database, lease
        self.random, self.seed = random.Random(seed), seed
        self.ports = [find_free_port() for _ in range(3)]
        self.servers = [self.start(port) for port in self.ports]
        self.killed_at = {}  # By process group.
        self.faults = Counter()
        self.stop_event = threading.Event()

    def start(self, port):
        options = " --max-requests 60 --max-requests-jitter 40 --timeout 300"
        return self.project.start(*(SERVER.format(port=port) + options).split())

    def generate_load(self, port):
        rng = random.Random(self.seed + self.ports.index(port))
        for number in itertools.count():
            if self.stop_event.wait(rng.uniform(0.02, 0.2)):
                return
            retry, always = rng.choice((0, 3)), rng.random() < 0.3
            job = {"retry": retry, "always": int(always), "fails": rng.choice((0, retry // 3))}
            job |= {
                "delay": rng.choice((0, 0, 1.5, 6)),
                "sleep_seconds": rng.choice((0, 0, 0.1, 1.6)),
            }
            query = urllib.parse.urlencode(
                job | {"atomic": rng.choice((0, 1)), "async": rng.choice((0, 1))}
            )
            label = f"{'always' if always else 'auto'}-{retry}-{port}-{number}"
            client = http.client.HTTPConnection("127.0.0.1", port, timeout=3)
            with (
                contextlib.closing(client),
                contextlib.suppress(OSError, http.client.HTTPException),
            ):
                client.request("GET", f"/accept/{label}?{query}")
                client.getresponse().read()

    # The faults

    def terminate(self, index):
        self.servers[index].terminate()
        self.servers[index].wait()
        self.servers[index] = self.start(self.ports[index])

    def kill(self, index):
        server = self.servers[index]
        self.killed_at[server.pid] = time.time()
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        self.servers[index] = self.start(self.ports[index])

    def suspend(self, index):
        os.killpg(self.servers[index].pid, signal.SIGSTOP)
        time.sleep(self.lease * 1.5)
        os.killpg(self.servers[index].pid, signal.SIGCONT)
        time.sleep(PERSISTED_AFTER)  # A suspended process could not persist its jobs.

    def restart_database(self, _):
        self.database.stop()
        time.sleep(self.random.choice((0, 1, self.lease * 1.2)))
        self.database.start()
        time.sleep(PERSISTED_AFTER)  # No job could be persisted during the outage.

    def run(self, seconds):
        clients = [threading.Thread(target=self.generate_load, args=(port,)) for port in self.ports]
        for client in clients:
            client.start()
        faults = [self.terminate, self.kill] * 3 + [self.suspend]
        if self.database is not None:
            faults.append(self.restart_database)
        deadline = time.monotonic() + seconds
        try:
            while time.monotonic() < deadline:
                for fault in self.random.sample(faults, len(faults)):
                    if time.monotonic() < deadline or fault.__name__ not in self.faults:
                        time.sleep(self.random.uniform(1, 3))
                        fault(self.random.randrange(3))
                        self.faults[fault.__name__] += 1
        finally:
            self.stop_event.set()
            for client in clients:
                client.join()

    def wait_for_final_rows(self):
        time.sleep(PERSISTED_AFTER)
        deadline = time.monotonic() + self.lease * 2 + 30
        while time.monotonic() < deadline:
            stored = fetch_job_rows(self.project)
            if all(row["ended_at"] for row in stored.values()):
                break
            time.sleep(1)
        return stored

    def check_outcomes(self, stored):
        lines = [line.split() for line in self.project.execution_log]
        starts = Counter(label for kind, label, *_ in lines if kind == "started")
        ran, counts = set(self.project.completed_labels), Counter()
        problems = [
            f"{label} started twice" for label in starts if starts[label] > 1 and "-0-" in label[:9]
        ]
        for _, label, job_id, group, at in (line for line in lines if line[0] == "accepted"):
            row, age = stored.get(job_id), self.killed_at.get(int(group), 1e99) - float(at)
            if label in ran:
                counts["ran"] += 1
            elif row and row["state"] == "failed" and _was_interrupted(row):
                counts["kept as failed"] += 1
            elif row is None and label.startswith("auto") and age < PERSISTED_AFTER:
                counts["killed while young"] += 1
            else:
                problems.append(f"{label} ({job_id}) is lost {age:.1f}s before a kill: {row}")
        return counts, problems


def _was_interrupted(row):
    """Return True if the last attempt ended by a kill or by the shutdown deadline."""
    last = json.loads(row["errors"])[-1]["type"]
    return last.endswith(("ProcessDied", "JobCancelled")) and row["attempts"] > row["retries"]


def run(project, database, *, seconds, lease, seed):
    """Return the counts of faults and outcomes, and a list of problems."""
    entry = database and database.create_database()
    use_store(project, entry, ORDOQ_POLL_INTERVAL=lease / 3)
    project.set_store_intervals(lease=lease)
    chaos = Chaos(project, database, lease, seed)
    chaos.run(seconds)
    counts, problems = chaos.check_outcomes(chaos.wait_for_final_rows())
    counts["resumed"] = len(project.get_logged_ids("task.resumed"))
    counts["recycled"] = project.output.count("Autorestarting")
    return {**chaos.faults, **counts}, problems


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--database", choices=SERVICES, default="postgresql")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--lease", type=float, default=30, help="in seconds, and 30 in real life")
    parser.add_argument("--seed", type=int, default=1)
    options = vars(parser.parse_args())
    with (
        SERVICES[options.pop("database")]() as database,
        tempfile.TemporaryDirectory(prefix="ordoq-") as directory,
        SubprocessProject(Path(directory)) as project,
    ):
        summary, problems = run(project, database, **options)
        for problem in problems[:5]:
            job_id = problem.split()[1].strip("()")
            print(*(line for line in project.log.splitlines() if job_id in line), sep="\n")
    print(summary, *problems[:50], f"{len(problems)} problem(s)", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
