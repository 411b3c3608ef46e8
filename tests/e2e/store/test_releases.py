"""Two releases of a project share the store, during a deploy and during its rollback."""

from collections import Counter

from tests.support import TEST_TIMEOUT, wait_until
from tests.support.project import ROOT
from tests.support.store import SERVER, fetch_job_rows, persist_jobs_and_exit

COMMON_KINDS, NEW_KINDS = ("renamed", "unchanged"), ("argument", "member", "enum")


class Deployment:
    def __init__(self, project):
        self.expected_labels = []
        self._project = project
        self._base_path = project.environment["PYTHONPATH"]
        self._servers = {}
        project.configure(
            INSTALLED_APPS=["ordoq_django", "tests.project", "shop"], ORDOQ_POLL_INTERVAL=0.2
        )

    def select_release(self, release):
        self._project.environment["PYTHONPATH"] = self._base_path
        self._project.add_to_path(ROOT / "tests/scenarios/releases" / release)

    def start_server(self, release):
        self.select_release(release)
        self._servers[release] = self._project.serve(f"{SERVER} -w 2")

    def stop_server(self, release):
        self._servers[release].terminate()
        self._servers.pop(release).wait(TEST_TIMEOUT * 2)

    def enqueue_jobs(self, release, phase, count=1):
        self.select_release(release)
        prefixes = [f"{phase}{index}{release}" for index in range(count)]
        code = f"import shop.tasks\nfor prefix in {prefixes}: shop.tasks.enqueue_jobs(prefix)"
        persist_jobs_and_exit(self._project, code)
        kinds = COMMON_KINDS + (NEW_KINDS if release == "new" else ())
        self.expected_labels += [f"{prefix}-{kind}" for prefix in prefixes for kind in kinds]

    def wait_for_jobs(self, unloadable_count=0):
        def count_states():
            rows = fetch_job_rows(self._project).values()
            return Counter("unloadable" if row["load_error"] else row["state"] for row in rows)

        success_count = len(self.expected_labels) - unloadable_count
        expected = +Counter(succeeded=success_count, unloadable=unloadable_count)
        wait_until(lambda: count_states() == expected, expected)


def test_no_job_fails_or_repeats_in_deploy_and_rollback(project_on_each_database):
    project = project_on_each_database
    deployment = Deployment(project)
    deployment.start_server("old")
    deployment.enqueue_jobs("new", "early")
    deployment.wait_for_jobs(unloadable_count=3)
    deployment.select_release("old")
    warnings = project.manage("check", "--database", "default").stderr
    assert warnings.count("ordoq.W010") == 3 and "'is_urgent'" in warnings

    deployment.start_server("new")
    for release in ("old", "new"):
        deployment.enqueue_jobs(release, "deploy", count=10)
    deployment.stop_server("old")
    deployment.enqueue_jobs("old", "late")
    deployment.wait_for_jobs()

    deployment.start_server("old")
    for release in ("old", "new"):
        deployment.enqueue_jobs(release, "rollback", count=10)
    deployment.wait_for_jobs()
    deployment.stop_server("new")
    deployment.enqueue_jobs("new", "stranded")
    deployment.wait_for_jobs(unloadable_count=3)

    deployment.start_server("new")
    deployment.wait_for_jobs()
    assert project.completed_labels == sorted(deployment.expected_labels)
    assert all(line.endswith(" present") for line in project.execution_log)
    for line in ("ran early0new-renamed old present", "ran late0old-renamed new present"):
        assert line in project.execution_log
    project.assert_not_logged("task.failed")
