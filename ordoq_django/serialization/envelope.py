"""The form in which a job moves between processes. Each stored format converts to and from it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from django.conf import settings

from ..context.propagation import ContextCapturer, PropagatedContext, inherit_context
from ..core.records import JobRecord
from .arguments import (
    Arguments,
    EncodedArguments,
    dump_arguments,
    load_arguments,
    load_hook_arguments,
    load_placeholders,
    reload_arguments,
)
from .context import EncodedContext, dump_propagated, dump_variables, load_context
from .originals import restore_keys
from .references import RowReference
from .saved_rows import SavedRows, find_references

type _Loader = Callable[[EncodedArguments], Arguments]


class JobInputs(NamedTuple):
    """The arguments and context of a job, which the `JobRecord` releases when the job ends."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    context: Context
    propagated: PropagatedContext | None


class JobEnvelope(NamedTuple):
    """A job as JSON-compatible data."""

    id: str | None  # None if the job has not been assigned an id yet.
    task: str  # The task's dotted path.
    arguments: EncodedArguments
    context: EncodedContext
    options: Mapping[str, Any]  # These override the options in the code that runs the job.
    attempts: int
    deferrals: int
    aliases: Sequence[str] = ()  # The task's paths in earlier releases.
    task_reference: Mapping[str, Any] | None = None  # See `TaskSpec.task_reference`.
    name: str | None = None


def get_job_inputs(job: JobRecord) -> JobInputs:
    args, kwargs = job.originals or (job.args, job.kwargs)
    return JobInputs(args, kwargs, job.context, job.propagated)


def find_argument_references(job: JobRecord, inputs: JobInputs) -> set[RowReference]:
    """Return the rows that `build_envelope()` needs in order to leave out unchanged values."""
    return find_references(restore_keys((inputs.args, inputs.kwargs), job.captured_keys))


def call_in_job_context[T](inputs: JobInputs, func: Callable[[], T]) -> T:
    """Call `func` with the job's language, on which lazy text depends, and its tenant."""
    propagated = inputs.propagated or PropagatedContext()

    def call_with_context() -> T:
        inherit_context(inputs.context)
        propagated.activate()
        with propagated.enter_states() if propagated.encoded_states is None else nullcontext():
            return func()

    return Context().run(call_with_context)


def build_envelope(job: JobRecord, inputs: JobInputs, rows: SavedRows | None = None) -> JobEnvelope:
    """Encode `job` or raise `SerializationError`. Only a lazy `request.user` can cause a query."""
    spec, propagated = job.spec, inputs.propagated or PropagatedContext()

    def dump_job_arguments() -> EncodedArguments:
        return propagated.encoded_arguments or dump_arguments(
            *restore_keys((inputs.args, inputs.kwargs), job.captured_keys),
            is_delayed=job.has_delay,
            rows=rows,
        )

    def dump_inputs() -> tuple[EncodedContext, EncodedArguments]:
        variables = dump_variables(inputs.context, spec.listed_variables)
        return dump_propagated(propagated) | variables, dump_job_arguments()

    context: EncodedContext = {}
    if inputs.context or inputs.propagated is not None:
        context, arguments = call_in_job_context(inputs, dump_inputs)
    else:
        arguments = dump_job_arguments()
    return JobEnvelope(
        id=job.cached_id,
        task=spec.path,
        arguments=arguments,
        context=context,
        options=spec.stored_options,
        attempts=job.attempts,
        deferrals=job.deferrals,
        aliases=spec.aliases,
        task_reference=spec.task_reference,
        name=job.name,
    )


def apply_envelope(job: JobRecord, envelope: JobEnvelope, capturer: ContextCapturer) -> None:
    """Restore `envelope` into `job`, a new record whose spec has its options. Runs no query."""
    job.cached_id, job.name = envelope.id, envelope.name
    job.attempts, job.deferrals = envelope.attempts, envelope.deferrals
    (job.args, job.kwargs), has_instances = load_placeholders(envelope.arguments)
    if has_instances:
        _load_arguments_for_each_call(job, lambda _, load: load(envelope.arguments))
    else:
        job.has_containers = job.spec.on_failure is not None
    if envelope.context or capturer.carriers or has_instances or settings.FORCE_SCRIPT_NAME:
        # A reference in the context is fetched on first use, which a coroutine cannot do.
        has_rows = has_instances or bool(
            envelope.context.get("states") or envelope.context.get("variables")
        )
        job.context, job.propagated = load_context(envelope.context, capturer, has_rows)


def fetch_instances_when_due(job: JobRecord, *, is_testing: bool) -> None:
    """Give each attempt of the delayed `job` the current rows of its model instances."""
    _load_arguments_for_each_call(job, partial(reload_arguments, is_testing=is_testing))
    if job.spec.on_loop:
        job.propagated = (job.propagated or PropagatedContext())._replace(has_rows=True)


def _load_arguments_for_each_call(
    job: JobRecord, get_arguments: Callable[[Arguments, _Loader], Arguments]
) -> None:
    """Fetch instances during the attempt, which has the tenant active and a timeout."""
    func, on_failure = job.spec.func, job.spec.on_failure

    def call_task(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = get_arguments((args, kwargs), load_arguments)
        return func(*args, **kwargs)

    def call_hook(error: BaseException, /, *args: Any, **kwargs: Any) -> Any:
        assert on_failure is not None
        args, kwargs = get_arguments((args, kwargs), load_hook_arguments)
        return on_failure(error, *args, **kwargs)

    job.spec = replace(job.spec, func=call_task, on_failure=on_failure and call_hook)
