"""Only `ordoq_django._internals` uses third-party internals, and it detects changes to them.

ruff rejects underscored names in the other subpackages. These tests cover the remaining cases.
"""

import ast
import functools
import signal
import sys
from pathlib import Path

import pytest

import ordoq_django
from ordoq_django._internals import django, servers, testing
from ordoq_django._internals.patching import InternalsChanged, wrap_method

PACKAGE_DIRECTORY = Path(ordoq_django.__file__).parent
INTERNALS_DIRECTORY = PACKAGE_DIRECTORY / "_internals"
# These Django attributes have public names but are not documented.
UNDOCUMENTED_ATTRIBUTES = {
    *("apps_ready", "atomic_blocks", "autocommit", "close_if_unusable_or_obsolete"),
    *("commit_on_exit", "errors_occurred", "execute_wrappers", "in_atomic_block", "loading"),
    *("needs_rollback", "queries_log", "ready_event", "receivers", "run_on_commit"),
    *("savepoint_state", "threadlocal", "Database", "log_task_started", "log_task_finished"),
}


ALLOWED_ASSIGNMENTS = {
    # These attributes are documented.
    *("pages.py: current_app", "sigterm.py: unraisablehook", "tracking.py: __traceback__"),
    *("instances.py: adding", "originals.py: adding", "references.py: adding"),
    # These attributes belong to a task's class, or to an object that the package created or copied.
    *("binding.py: setattr", "propagation.py: readers", "libraries.py: domain_url"),
    *("logs.py: exc_text", "logs.py: filters", "mail.py: extra_headers", "records.py: setattr"),
    *("smtp.py: connection", "smtp.py: open", "stored_mail.py: __class__"),
    *("stored_mail.py: alternatives", "stored_mail.py: setattr"),
    *("options.py: is_naive_time_local", "values.py: maxother", "values.py: maxstring"),
}


def iter_nodes_outside_internals():
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        if INTERNALS_DIRECTORY not in path.parents:
            for node in ast.walk(ast.parse(path.read_text())):
                yield path, node


def test_undocumented_attributes_outside_internals_are_not_used():
    usages = {
        f"{path.name}: {node.attr}"
        for path, node in iter_nodes_outside_internals()
        if isinstance(node, ast.Attribute) and node.attr in UNDOCUMENTED_ATTRIBUTES
        if ast.unparse(node.value) != "db"  # `db` is the module `_internals.db`.
    }
    assert not usages


def find_patches(tree):
    """Yield each `setattr()`, and each assignment to an attribute of a foreign object."""
    for node in ast.walk(tree):
        if (isinstance(node, ast.Name) and node.id == "setattr") or (
            isinstance(node, ast.Attribute) and node.attr == "__setattr__"
        ):
            yield "setattr"
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            is_package_attribute = (
                ast.unparse(node.value) == "self" or node.attr in collect_package_attributes()
            )
            if not is_package_attribute:
                yield node.attr


@functools.cache
def collect_package_attributes():
    """Return the names of the data attributes that the package's classes define."""
    names = set()
    for _, node in iter_nodes_outside_internals():
        if isinstance(node, ast.ClassDef):
            for statement in node.body:
                targets = getattr(statement, "targets", [getattr(statement, "target", None)])
                names.update(target.id for target in targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.update([node.attr] if ast.unparse(node.value) == "self" else [])
    return names


@pytest.mark.parametrize("code", ["connection.send = print", "setattr(module, 'name', 1)"])
def test_find_patches_detects_assignment_and_setattr(code):
    assert list(find_patches(ast.parse(code)))


def test_assignments_outside_internals_match_allowlist():
    patches = {
        f"{path.name}: {name}"
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if INTERNALS_DIRECTORY not in path.parents
        for name in find_patches(ast.parse(path.read_text()))
    }
    assert patches == ALLOWED_ASSIGNMENTS


def test_wrap_method_with_missing_method_raises():
    with pytest.raises(InternalsChanged, match=r"Path\.renamed\(\).*Upgrade"):
        wrap_method(Path, "renamed", print)


def test_task_result_with_changed_internals_raises():
    with pytest.raises(InternalsChanged):
        django.set_return_value(Path(), 1)
    with pytest.raises(InternalsChanged):
        django.create_unvalidated_class(Path)


def test_watch_tests_with_changed_django_test_state_raises(monkeypatch):
    monkeypatch.setattr(testing, "setup_test_environment", lambda: None)
    with pytest.raises(InternalsChanged, match=r"_TestState\.saved_data"):
        testing.watch_tests(after_atomic_block=print, at_test_end=print)


def test_replace_reloader_runner_with_changed_reloader_raises(monkeypatch):
    monkeypatch.setattr("django.utils.autoreload.restart_with_reloader", lambda: None)
    with pytest.raises(InternalsChanged, match="reloader"):
        servers.replace_reloader_runner(print)


def test_suppress_signal_reraise_with_changed_uvicorn_warns(monkeypatch):
    server_class = type(
        "Server", (), {"__module__": "uvicorn.server", "capture_signals": lambda _: None}
    )
    monkeypatch.setattr(signal, "getsignal", lambda _: server_class().capture_signals)
    with pytest.warns(RuntimeWarning, match="_captured_signals"):
        servers.suppress_uvicorn_signal_reraise(print)


@pytest.mark.parametrize(
    "patch_statement",
    [
        "SyncToAsync.deadlock_context = contextvars.ContextVar('renamed')",
        "SyncToAsync.thread_handler = lambda self: None",
    ],
)
def test_import_with_changed_asgiref_raises(project, patch_statement):
    code = f"import contextvars; from asgiref.sync import *; {patch_statement}; import ordoq_django"
    assert "InternalsChanged" in project.run(sys.executable, "-c", code, status=1).stderr
