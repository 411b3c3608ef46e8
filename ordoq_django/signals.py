"""Telemetry signals. Each is sent with two dicts, `measurements` and `metadata`."""

from typing import Any

from django.dispatch import Signal


class TelemetrySignal(Signal):
    # Whether any telemetry signal has ever had a receiver. While False, jobs skip the per-signal
    # check for receivers.
    in_use = False

    def connect(self, *args: Any, **kwargs: Any) -> None:
        super().connect(*args, **kwargs)
        TelemetrySignal.in_use = True


job_enqueue = TelemetrySignal()
job_execute_start = TelemetrySignal()
job_execute_stop = TelemetrySignal()
job_execute_exception = TelemetrySignal()
job_retry = TelemetrySignal()
job_terminal = TelemetrySignal()
job_control = TelemetrySignal()
queue_depth = TelemetrySignal()
queue_in_flight = TelemetrySignal()
