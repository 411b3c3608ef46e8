"""Run each contender in its own process, in alternating rounds, and print medians and ratios."""

import argparse
import compileall
import importlib.util
import json
import os
import platform
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import django

_ENGINES = ("django-ox", "django-tasks-db")

# Name: the function that measures, and its contenders. Ratios are the first over each other.
SUITE = {
    "query": ("real.measure_one_query", ("ordoq", "careful_pool")),
    "cache": ("real.measure_one_cache_call", ("ordoq", "careful_pool")),
    "waits": ("real.measure_async_waits", ("ordoq, 2,000 slots", "taskiq", "ordoq, 100 slots")),
    "async": ("real.measure_async_noop", ("ordoq", "taskiq")),
    "drain": ("real.measure_stored_backlog", ("ordoq", *_ENGINES)),
    "always": ("real.measure_stored_enqueue", ("ordoq", *_ENGINES)),
    "start": ("real.measure_stored_start", ("ordoq",)),
    "mail": ("real.measure_mail", ("ordoq", "django")),
    "connected": ("real.measure_connected_workers", ("ordoq", "bare_pool")),
    "burst": (
        "measures.measure_burst",
        ("ordoq", "bare_pool", "careful_pool", "huey", "dramatiq", "apscheduler", "tasks_local"),
    ),
    "tasks": ("measures.measure_burst", ("ordoq_tasks", "tasks_local", "ordoq_tasks_logged")),
    "logged": ("measures.measure_logging", ("ordoq", "careful_pool")),
    "latency": ("measures.measure_latency", ("ordoq", "bare_pool")),
    "memory": ("measures.measure_memory", ("ordoq", "bare_pool")),
    "backlog": ("measures.measure_backlog", ("100,000 waiting", "1,000 waiting")),
    "io": ("measures.measure_io_jobs", ("ordoq", "bare_pool")),
    "idle": ("measures.measure_idle_process", ("ordoq", "django alone")),
    "store": ("measures.measure_persistence", ("10,000 jobs", "1,000 jobs")),
    "view": ("site.measure_view", ("ordoq", "no enqueue", "bare_pool")),
    "paths": ("paths.measure_paths", ("8,000 jobs", "96 jobs")),
    "features": ("features.measure_features", ("2,000 jobs", "40 jobs")),
    "pages": ("pages.measure_pages", ("1,000,000 rows", "1,000 rows")),
}


def measure_in_process(function, contender, scale):
    module, name = function.split(".")
    measure = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    print(json.dumps(measure(contender, float(scale))), flush=True)
    os._exit(0)  # The threads of some contenders would block a normal exit.


def run_benchmark(name, rounds, scale, prepare_child):
    function, contenders = SUITE[name]
    samples = defaultdict(lambda: {contender: [] for contender in contenders})
    for round_ in range(rounds):
        for contender in contenders[:: -1 if round_ % 2 else 1]:
            prepare_child()
            command = [sys.executable, "-m", "benchmarks", "--child", function, contender, scale]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            for figure, value in json.loads(output.splitlines()[-1]).items():
                samples[figure][contender].append(value)
    return {
        figure: {contender: statistics.median(series) for contender, series in values.items()}
        for figure, values in samples.items()
    }


def print_figures(name, figures):
    print(f"\n{name}")
    for figure, medians in figures.items():
        (first, baseline), *others = medians.items()
        cells = [f"{first} {_format_number(baseline)}"] + [
            f"{contender} {_format_number(value)}"
            + (f" ({baseline / value:.2f}x)" if value else "")
            for contender, value in others
        ]
        print(f"  {figure + ':':36}", " | ".join(cells), flush=True)


def _format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SUITE)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="only see that it all still runs")
    parser.add_argument("--chart", type=Path, help="write the burst figures to this SVG file")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        measure_in_process(*options.child)
    if unknown := set(options.names) - set(SUITE):
        parser.error(f"unknown: {', '.join(unknown)}")

    print(
        f"Python {platform.python_version()}, Django {django.__version__}, {os.cpu_count()} cores"
    )
    compileall.compile_dir(
        Path(importlib.util.find_spec("ordoq_django").origin).parent, quiet=1
    )  # As pip does.
    from . import real  # Not in the children, one of which times Django's import.

    rounds, scale = (1, "0.02") if options.tiny else (options.rounds, "1")
    for name in options.names or SUITE:
        with (
            real.start_servers()
            if SUITE[name][0].startswith(("real.", "features.", "pages."))
            else nullcontext(tuple) as prepare
        ):
            figures = run_benchmark(name, rounds, scale, prepare)
        print_figures(name, figures)
        if name == "burst" and options.chart:
            from .chart import draw_chart

            options.chart.write_text(draw_chart(next(iter(figures.values()))))


main()
