"""Loads mutated rows under limits on memory and time. Run it with `make fuzz`.

A case is a fault if loading raises anything but the two expected errors, takes too long, uses too
much memory, or runs code that a row must not be able to reach.
"""

import argparse
import copy
import json
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import django
from django.conf import settings
from django.db import connection

from ordoq_django import ordoq_task
from ordoq_django.context.propagation import ContextCapturer
from ordoq_django.lifecycle import current
from ordoq_django.serialization.validation import MalformedDataError, NotLoadableError
from ordoq_django.store.loader import JobLoader, describe_load_error
from tests.compatibility import load_fixture
from tests.support.project import ROOT
lazy from ordoq_django.models import StoredJob
lazy from tests.catalog import data

MAX_MEMORY_BYTES = 1 << 30
MAX_CASE_SECONDS = 5  # Of CPU time, so that a busy machine causes no fault.
FORBIDDEN_EVENTS = (
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "subprocess.Popen",
    "pickle.find_class",
)
FORBIDDEN_MODULES = ("antigravity", "this", "pip", "tkinter", "test", "json.__main__")

forbidden_calls = []


class CaseTimeout(BaseException):
    pass


def call_canary(*args, **kwargs):
    forbidden_calls.append("a function")


class Canary:
    __new__ = __init__ = __call__ = __setstate__ = call_canary
    attribute = property(call_canary, call_canary)


@ordoq_task(on_failure=lambda *args, **kwargs: None)
def accept_anything(*args, **kwargs):
    pass


PATHS = [
    *(
        "tests.fuzz:call_canary",
        "tests.fuzz.call_canary",
        "tests.fuzz:Canary",
        "tests.fuzz:settings",
    ),
    *("tests.fuzz:Canary.attribute", "tests.fuzz.Canary.__call__", "os:system", "builtins:eval"),
    *("subprocess:Popen", "pickle:loads", "enum:Enum", "pydantic:BaseModel", "builtins:type"),
    *(f"{module}{suffix}" for module in FORBIDDEN_MODULES for suffix in ("", ":main", ".main")),
]
STRINGS = [*PATHS, "", "\0", "\ud800", "x" * 5000, "9" * 5000, "1e999999999", "../..", "__class__"]
NUMBERS = [0, -1, 1, 2**31, 2**63, 10**400, 0.5, 1e308, float("nan"), float("inf"), True, None]
COLUMNS = ["task", "preset", "version", "priority", "attempts", "deferrals", "retries", "due_at"]
COLUMNS += ["original_priority", "replaces_at", "saved_at", "errors", "task_metadata"]


class Mutator:
    def __init__(self, rows, seed):
        self._rows = rows
        self._random = random.Random(seed)
        slots = [slot for row in rows for slot in list_slots(json.loads(row["payload"]))]
        self._fragments = [parent[key] for parent, key in slots]
        self._keys = [*STRINGS, *(key for _, key in slots if isinstance(key, str))]

    def mutate_row(self):
        row = dict(self._random.choice(self._rows))
        payload = json.loads(row["payload"])
        for _ in range(self._random.choice([0, 1, 1, 1, 2, 5])):
            self._mutate_tree(payload)
        row["payload"] = json.dumps(payload)
        match self._random.randrange(12):
            case 0:
                row[self._random.choice(COLUMNS)] = self._random.choice([*STRINGS, *NUMBERS])
            case 1:
                index = self._random.randrange(len(text := row["payload"]))
                character = self._random.choice(['"', "[", "{", "-", "9", "\\", "", "[" * 3000])
                row["payload"] = text[:index] + character + text[index + 1 :]
        return row

    def _mutate_tree(self, payload):
        if not (slots := list_slots(payload)):
            return
        choose = self._random.choice
        parent, key = choose(slots)
        match self._random.randrange(7):
            case 0:
                del parent[key]
            case 1:
                parent[key] = choose(NUMBERS)
            case 2:
                parent[key] = choose(STRINGS)
            case 3 if isinstance(parent, dict):
                parent[choose(self._keys)] = parent.pop(key)
            case 4:
                for _ in range(choose([1, 1, 1, 400])):
                    parent[key] = {"type": choose(["tuple", "frozenset"]), "value": [parent[key]]}
            case _:
                parent[key] = copy.deepcopy(choose(self._fragments))


def list_slots(root):
    """Return each container in `root` with each of its keys."""
    slots, pending = [], [root]
    while pending:
        node = pending.pop()
        if isinstance(node, dict | list):
            keys = list(node if isinstance(node, dict) else range(len(node)))
            slots += [(node, key) for key in keys]
            pending += [node[key] for key in keys]
    return slots


def run_case(row, loader):
    """Return the name of the expected outcome, or raise."""
    try:
        job = loader.load_job(row)
    except NotLoadableError as error:
        assert len(describe_load_error(row, error)) <= 255
        return "waiting"
    except MalformedDataError as error:
        assert str(error)
        return "failed"
    spec = job.spec
    assert 0 < spec.timeout <= 3600 and 0 <= spec.backoff < float("inf") and spec.retries >= 0
    assert 0 <= job.priority <= 100 and job.attempts >= 0 and isinstance(job.name, str | None)
    # An ordinary exception here would only fail the attempt.
    for call in (spec.func, partial(spec.on_failure or spec.func, ValueError())):
        try:
            call(*job.args, **job.kwargs)
        except MemoryError:
            raise
        except Exception:
            continue
    return "loaded"


def record_forbidden_event(event, args):
    if event in FORBIDDEN_EVENTS or (event == "import" and args[0] in FORBIDDEN_MODULES):
        forbidden_calls.append(f"{event} {args[:1]}")
        raise CaseTimeout


def raise_timeout(signum, frame):
    raise CaseTimeout


def set_up_process():
    settings.configure(
        INSTALLED_APPS=[
            "ordoq_django",
            "django.contrib.contenttypes",
            "tests.catalog",
            "tests.project",
        ],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        DEFAULT_AUTO_FIELD="django.db.models.AutoField",
        ORDOQ_EAGER=True,
        TIME_ZONE="UTC",
    )
    django.setup()
    data.create_catalog(connection)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    signal.signal(signal.SIGVTALRM, raise_timeout)
    sys.addaudithook(record_forbidden_event)


def load_seed_rows():
    rows = [*load_fixture("store_payload_1.json"), *load_fixture("store_payload_2.json")]
    for row in rows:
        row["task"] = "tests.fuzz.accept_anything"
        row["payload"] = row["payload"].replace("tests.store.jobs:", "tests.project.store_tasks:")
        payload = json.loads(row["payload"])
        payload.get("context", {}).pop("states", None)
        if "aliases" in payload:
            payload["aliases"] = [row["task"]]
        row["payload"] = json.dumps(payload)
    return rows


def run_in_subprocess(*arguments):
    command = [sys.executable, "-c", "import tests.fuzz; tests.fuzz.main()", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--cases", type=int, default=sys.maxsize)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    options = parser.parse_args()
    set_up_process()
    mutator, outcomes = Mutator(load_seed_rows(), options.seed), Counter()
    config, deadline = current.get_config(), time.monotonic() + options.seconds
    while outcomes.total() < options.cases and time.monotonic() < deadline:
        row = mutator.mutate_row()
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CASE_SECONDS)
        try:
            outcomes[run_case(StoredJob(**row), JobLoader(config, ContextCapturer(())))] += 1
            assert not forbidden_calls, forbidden_calls
        except BaseException:
            print(f"Fault in case {outcomes.total()} of seed {options.seed}: {str(row)[:5000]}")
            raise
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    assert len(outcomes) == 3, outcomes
    print(f"No fault with seed {options.seed}: {dict(outcomes)}, at most {peak_megabytes} MB")
