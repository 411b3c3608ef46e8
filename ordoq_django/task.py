"""The `@ordoq_task` decorator and the `Task` class that wraps the decorated function."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from sys import modules
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol, Self, Unpack, overload

from asgiref.sync import sync_to_async

from .config import options
from .config.options import CallOptions, DecoratorOptions
from .core.errors import InvalidJob
from .core.job import Job
from .core.records import JobRecord, TaskSpec
from .execution import binding, definition
from .execution.definition import TaskDefinition, find_signature_error
from .execution.enqueue import EnqueueOptions, Enqueuer
from .execution.schedule_registry import register_schedule
from .lifecycle import current
from .lifecycle.runtime import Runtime
lazy from .durable.worker import create_forwarding_target

_MAX_CACHE_ENTRIES = 100
_UNRESOLVED: Any = (sentinel("NO_ENQUEUER"), None)

# Every task that was defined, by dotted path.
registry: dict[str, Task[..., Any, Any]] = {}


class _TaskCache:
    """Caches work across calls. Copies of a task that have the same task options share a cache."""

    __slots__ = ("option_variants", "resolved_spec", "validated_signatures")

    def __init__(self, validated_signatures: set[object] | None = None) -> None:
        # The argument counts and keyword names that are known to match the function's signature.
        self.validated_signatures = set() if validated_signatures is None else validated_signatures
        # The spec is valid until a settings change, a fork or a test replaces the enqueuer.
        self.resolved_spec: tuple[Enqueuer, TaskSpec] = _UNRESOLVED
        self.option_variants: dict[object, _TaskCache] = {}

    def get_variant(self, changes: dict[str, Any]) -> _TaskCache:
        # Callable options are not cached, because the key would keep them alive.
        key = None if options.get_callable_options(changes) else tuple(changes.items())
        variant = self.option_variants.get(key) or _TaskCache(
            None if "on_failure" in changes else self.validated_signatures
        )
        if key is not None and len(self.option_variants) < _MAX_CACHE_ENTRIES:
            self.option_variants[key] = variant
        return variant


def _raise_celery_api_error(task: object) -> None:
    raise AttributeError(
        "delay() and apply_async() are Celery's API. Use task.enqueue(), with options in using()."
    )


class Task[**P, R, C](TaskDefinition):
    """A function that can also be enqueued.

    `R` is the result of a job. `C` is the result of a direct call: `R`, or a coroutine of `R`.
    """

    func: Callable[P, C]

    def __init__(self, func: Callable[P, C], task_options: dict[str, Any]) -> None:
        self._method_type: type | None = None
        if isinstance(func, (classmethod, staticmethod)):
            self._method_type, func = type(func), func.__func__
        name_source = _get_name_source(func)
        *scopes, _ = name_source.__qualname__.split(".")
        if self._method_type is None and scopes and scopes[-1] != "<locals>":
            self._method_type = (
                None if inspect.ismethod(func) or name_source is not func else MethodType
            )
        if inspect.isfunction(func):  # Such as `alters_data`, or an admin action's description.
            vars(self).update(vars(func))
        functools.update_wrapper(self, name_source, updated=())
        self.__wrapped__ = self.func = func
        self.path = f"{name_source.__module__}.{name_source.__qualname__}"
        self.options = task_options
        self._per_call: EnqueueOptions | None = None  # Set only on a copy from `using()`.
        self._overrides: dict[str, Any] = {}  # The task options that `using()` has changed.
        self._task_cache = _TaskCache()
        if inspect.iscoroutinefunction(func):
            inspect.markcoroutinefunction(self)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        return self.func(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        # Only a task that is defined as a method binds. `class View: task = send_welcome` does not.
        if self._method_type is not None and issubclass(self._method_type, classmethod):
            instance = owner or type(instance)
        elif instance is None or self._method_type is not MethodType:
            return self
        return self._copy_with(_BoundTask, __self__=instance, _unbound=self, _method_type=None)

    if not TYPE_CHECKING:
        delay = apply_async = property(_raise_celery_api_error)

    def __repr__(self) -> str:
        return f"<Task {self.path}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the task by its dotted path, like a function, if it is importable."""
        source = self.path if definition.is_importable(self) else self.func
        state: dict[str, Any] = {"_overrides": self._overrides} if self._overrides else {}
        state |= {"__self__": self.__self__} if isinstance(self, _BoundTask) else {}
        return _unpickle, (source, self.options, self._per_call, state)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def _copy_with(self, cls: Any = None, /, **attributes: object) -> Self:
        copy: Self = object.__new__(cls or type(self))
        copy.__dict__.update(self.__dict__, **attributes)
        return copy

    def using(self, **overrides: Unpack[CallOptions]) -> Self:
        """Return a copy with other options. The task itself does not change."""
        changes = options.parse_options("using()", options.CALL, overrides)
        per_call = self._per_call
        if added := {key: changes.pop(key) for key in options.CALL_ONLY & changes.keys()}:
            per_call = EnqueueOptions(**added) if per_call is None else per_call._replace(**added)
        return self._copy_with_options(changes, per_call)

    def _copy_with_options(self, changes: dict[str, Any], per_call: EnqueueOptions | None) -> Self:
        if not changes:
            return self._copy_with(_per_call=per_call)
        return self._copy_with(
            _per_call=per_call,
            _task_cache=self._task_cache.get_variant(changes),
            _overrides=self._overrides | changes,
            options={**self.options, **changes},
        )

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """Enqueue a call and return immediately. In a transaction, the job waits for the commit."""
        cache = self._task_cache
        call_signature = (len(args), *kwargs) if kwargs else len(args)
        if call_signature not in cache.validated_signatures:
            self._check_call(call_signature, args, kwargs)
        enqueuer, spec = cache.resolved_spec
        if enqueuer is not current.ready_enqueuer or len(modules) != current.module_count_seen:
            runtime = current.get_runtime()
            if enqueuer is not runtime.enqueuer:
                enqueuer, spec = cache.resolved_spec = runtime.enqueuer, self._build_spec(runtime)
        return enqueuer.enqueue(spec, args, kwargs, self._per_call)

    def resume(self, stored_options: dict[str, Any]) -> JobRecord:
        """Create the record of a stored job. The store then sets its arguments and context."""
        runtime, task = current.get_runtime(), self._copy_with_options(stored_options, None)
        cache = task._task_cache  # noqa: SLF001
        if cache.resolved_spec[0] is not runtime.enqueuer:
            cache.resolved_spec = runtime.enqueuer, task._build_spec(runtime)  # noqa: SLF001
        return JobRecord(runtime.queue, cache.resolved_spec[1], (), 0.0)

    def create_occurrence_job(self) -> JobRecord:
        runtime = current.get_runtime()
        return JobRecord(runtime.queue, self._build_spec(runtime), (), runtime.queue.clock())

    def _build_spec(self, runtime: Runtime) -> TaskSpec:
        forwarding_target = None
        if alias := runtime.config.get_forwarding_alias(self.options.get("preset", "default")):
            forwarding_target = create_forwarding_target(alias)
        declared = registry.get(self.path, self).options.get("on_duplicate")
        needs_name = self.options.get("on_duplicate", "raise") not in ("raise", declared)
        return runtime.resolve_spec(
            self.func,
            self.path,
            self.options,
            forwarding_target=forwarding_target,
            unserializable_reason=self._find_unserializable_reason(),
            needs_name=needs_name,
            stored_options=options.dump_stored_options(self._overrides),
        )

    def _find_unserializable_reason(self) -> str | None:
        callable_options = options.get_callable_options(self.options)
        declared = options.get_callable_options(registry.get(self.path, self).options)
        for key in callable_options.keys() | declared.keys():
            # Exception classes are stored by their dotted paths.
            is_stored = key == "retry_on" and key not in callable_options
            if callable_options.get(key) != declared.get(key) and not is_stored:
                return f"its {key} is from using(), and not from @ordoq_task()"
        return definition.find_import_error(self.path, self.func)

    def _check_call(
        self, call_signature: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if reason := find_signature_error(self.func, *args, **kwargs):
            misplaced = next((key for key in kwargs if key in options.CALL), None)
            advice = f" Options go in using(): task.using({misplaced}=...).enqueue()."
            raise InvalidJob(
                f"{self.path} cannot be called with these arguments: {reason}."
                f"{advice if misplaced else ''}"
            )
        hook = self.options.get("on_failure")
        if hook is not None and (reason := find_signature_error(hook, None, *args, **kwargs)):
            raise InvalidJob(
                f"The on_failure of {self.path} must accept the error and then the job's own "
                f"arguments: {reason}."
            )
        if len(self._task_cache.validated_signatures) < _MAX_CACHE_ENTRIES:
            self._task_cache.validated_signatures.add(call_signature)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """`enqueue()` for async code."""
        enqueuer, spec = self._task_cache.resolved_spec
        is_ready = enqueuer is current.ready_enqueuer and len(modules) == current.module_count_seen
        if is_ready and enqueuer.can_enqueue_on_loop(spec, self._per_call):
            return self.enqueue(*args, **kwargs)
        # Enqueue on the thread that runs this coroutine's ORM calls, which owns its transaction.
        return await sync_to_async(self.enqueue)(*args, **kwargs)


class _BoundTask(Task[..., Any, Any]):
    """A task that is bound to an instance or a class, which becomes the job's first argument."""

    __self__: object
    _unbound: Task[..., Any, Any]

    # Each attribute access creates a new `_BoundTask`, so a mock must also be set on `_unbound`.
    def __setattr__(self, name: str, value: object) -> None:
        vars(self)[name] = vars(self._unbound)[name] = value

    def __delattr__(self, name: str) -> None:
        del vars(self)[name], vars(self._unbound)[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(self.__self__, *args, **kwargs)

    def enqueue(self, /, *args: Any, **kwargs: Any) -> Job[Any]:
        return super().enqueue(self.__self__, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return definition.get_signature(MethodType(self.func, self.__self__))

    def __eq__(self, other: object) -> bool:
        """Compare like bound methods, so that a bound task can be disconnected from a signal."""
        return (
            isinstance(other, _BoundTask)
            and other.__self__ is self.__self__
            and (other._task_cache, other._per_call) == (self._task_cache, self._per_call)
        )

    def __hash__(self) -> int:
        return hash((id(self.__self__), self._task_cache))


def mark_as_continuation[**P, R, C](task: Task[P, R, C]) -> Task[P, R, C]:
    """Return a copy of `task` whose jobs continue a running job's work, so that neither the gate
    nor the capacity limit rejects them."""

    def set_continuation_flag(job: JobRecord) -> None:
        job.is_continuation = True

    per_call = (task._per_call or EnqueueOptions())._replace(prepare=set_continuation_flag)  # noqa: SLF001
    return task._copy_with(_per_call=per_call)  # noqa: SLF001


def _check_schedule(task: Task[..., Any, Any]) -> None:
    if task.options.get("cron") and task.options.get("every"):
        problem = "both 'cron' and 'every' are set. Remove one of them"
    elif registry.get(task.path) is not task:
        problem = "no other process can import it. Define it at the top level of a module"
    elif reason := find_signature_error(task.func):
        problem = f"a scheduled job has no arguments ({reason}). Give each parameter a default"
    else:
        return
    raise InvalidJob(f"{task.path} cannot be scheduled: {problem}.")


def _get_name_source(func: Any) -> Any:
    """Return the object whose `__module__` and `__qualname__` form the task's path."""
    while isinstance(func, functools.partial):
        func = func.func
    return func if hasattr(func, "__qualname__") else type(func)


def _unpickle(
    source: Any,
    task_options: dict[str, Any],
    per_call: EnqueueOptions | None,
    state: dict[str, Any],
) -> Any:
    task: Any = (
        definition.resolve_path(source) if isinstance(source, str) else Task(source, task_options)
    )
    if task.options == task_options and per_call is None and not state:
        return task
    attributes = {
        "options": task_options,
        "_per_call": per_call,
        "_task_cache": _TaskCache(),
        **state,
    }
    attributes["_unbound"] = task
    return task._copy_with(_BoundTask if "__self__" in state else Task, **attributes)  # noqa: SLF001


class _Decorator(Protocol):
    @overload
    def __call__[**P, R](
        self, func: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Task[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__[**P, R](self, func: Callable[P, R], /) -> Task[P, R, R]: ...


@overload
def ordoq_task[**P, R](
    func: Callable[P, Coroutine[Any, Any, R]], /, **task_options: Unpack[DecoratorOptions]
) -> Task[P, R, Coroutine[Any, Any, R]]: ...
@overload
def ordoq_task[**P, R](
    func: Callable[P, R], /, **task_options: Unpack[DecoratorOptions]
) -> Task[P, R, R]: ...
@overload
def ordoq_task(**task_options: Unpack[DecoratorOptions]) -> _Decorator: ...
def ordoq_task(func: Any = None, /, **task_options: Any) -> Any:
    """Turn a sync or async function into a `Task`. Use it with or without options."""
    parsed_options = options.parse_options("@ordoq_task", options.TASK, task_options)

    def create_task(func: Any) -> Task[..., Any, Any]:
        inner = func.__func__ if isinstance(func, classmethod) else func
        if not callable(inner):
            raise InvalidJob(
                f"@ordoq_task must decorate a function, got {func!r}. Pass options by keyword, "
                "as in @ordoq_task(preset='email')."
            )
        task: Task[..., Any, Any] = Task(func, parsed_options)
        if inspect.isgeneratorfunction(task.func) or inspect.isasyncgenfunction(task.func):
            raise InvalidJob(
                f"{task.path} is a generator, so its job would end before any of its code ran. "
                "Make the task a function that iterates over it."
            )
        # Local functions would accumulate in `registry`, and a partial has its function's path.
        if "<" not in task.path and not isinstance(func, functools.partial):
            registry[task.path] = task
            definition.tasks_by_alias.update(dict.fromkeys(task.aliases, task))
        if task.trigger is not None:
            _check_schedule(task)
            register_schedule(task)
        if inspect.isfunction(func):
            binding.rewrap_if_classmethod(task, create_task)
        return task

    return create_task if func is None else create_task(func)
