"""The paths by which stored jobs refer to classes."""

from dataclasses import dataclass

from ..core import errors
from ..core.job import DuplicateName, JobSnapshot
from ..core.policy import Priority
from ..core.records import JobState
from ..core.retries import Fail, Retry
from ..core.status import QueueState, Stats

# Other releases read and write these paths, so a key must not change when its class moves.
STORED_CLASSES: frozendict[str, type] = frozendict(
    {
        "ordoq_django.core.errors.DrainTimeout": errors.DrainTimeout,
        "ordoq_django.core.errors.GateClosed": errors.GateClosed,
        "ordoq_django.core.errors.InvalidJob": errors.InvalidJob,
        "ordoq_django.core.errors.JobCancelled": errors.JobCancelled,
        "ordoq_django.core.errors.JobInterrupted": errors.JobInterrupted,
        "ordoq_django.core.errors.JobNotFound": errors.JobNotFound,
        "ordoq_django.core.errors.JobTimedOut": errors.JobTimedOut,
        "ordoq_django.core.errors.OrdoqError": errors.OrdoqError,
        "ordoq_django.core.errors.Overloaded": errors.Overloaded,
        "ordoq_django.core.errors.ProcessDied": errors.ProcessDied,
        "ordoq_django.core.errors.ShuttingDown": errors.ShuttingDown,
        "ordoq_django.core.errors.Terminated": errors.Terminated,
        "ordoq_django.core.job.DuplicateName": DuplicateName,
        "ordoq_django.core.job.JobSnapshot": JobSnapshot,
        "ordoq_django.core.policy.Priority": Priority,
        "ordoq_django.core.records.JobState": JobState,
        "ordoq_django.core.retries.Fail": Fail,
        "ordoq_django.core.retries.Retry": Retry,
        "ordoq_django.core.status.QueueState": QueueState,
        "ordoq_django.core.status.Stats": Stats,
    }
)
_STORED_PATHS = {cls: path for path, cls in STORED_CLASSES.items()}


def get_import_path(cls: type) -> str:
    """Return the dotted path that imports `cls` in this release."""
    return f"{cls.__module__}.{cls.__qualname__}"


def get_stored_path(cls: type) -> str:
    """Return the dotted path that a stored job uses for `cls`."""
    return _STORED_PATHS.get(cls) or get_import_path(cls)


def convert_to_import_path(stored_path: str) -> str:
    cls = STORED_CLASSES.get(stored_path)
    return stored_path if cls is None else get_import_path(cls)


@dataclass(frozen=True)
class ExceptionTypeMatcher:
    """A `retry_on` that matches exception classes by path, so a stored job need not import them."""

    names: frozenset[str]

    def __call__(self, error: BaseException) -> bool:
        return any(get_stored_path(cls) in self.names for cls in type(error).__mro__)
