import subprocess

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from ordoq_django.contrib.prometheus import OrdoqCollector
from tests.support import TEST_TIMEOUT, call_function, do_nothing
from tests.support.services import find_program


def test_scrape_covers_all_processes_and_replacement_reuses_worker_label(project):
    for index in range(3):
        process = project.start_scenario("prometheus.create_jobs_and_block", index)
        project.wait_for_text(f"ready {index}")
        if index == 0:
            process.kill()
            process.wait()
    text = project.run_scenario("prometheus.print_metrics").stdout
    samples = [
        sample for family in text_string_to_metric_families(text) for sample in family.samples
    ]

    def get_values_by_worker(name, **labels):
        return {
            sample.labels.get("worker"): sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        }

    assert get_values_by_worker("ordoq_processes", state="responsive") == {None: 3}
    for result in ("completed", "failed"):
        counts = get_values_by_worker("ordoq_jobs_total", preset="default", result=result)
        assert counts == {"0": 1, "1": 1, "2": 0}
    assert get_values_by_worker("ordoq_queued", preset='odd "name"\n') == {"0": 1, "1": 1}
    assert "secret" not in text


def test_metrics_pass_promtool_check():
    call_function.enqueue(do_nothing).result(TEST_TIMEOUT)
    registry = CollectorRegistry()
    registry.register(OrdoqCollector())
    text = generate_latest(registry)
    assert b'ordoq_wait_seconds{quantile="0.5"' in text
    result = subprocess.run(
        [find_program("promtool"), "check", "metrics"], input=text, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
