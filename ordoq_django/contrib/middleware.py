"""Middleware that responds with 503 when the queue rejects a view's job."""

from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin
from django.utils.log import log_response

from ..core.errors import GateClosed, Overloaded, ShuttingDown


class BackpressureMiddleware(MiddlewareMixin):
    """Supports sync and async views. Subclass it to change `retry_after` (in seconds)."""

    retry_after = 5

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not isinstance(error, (Overloaded, GateClosed, ShuttingDown)):
            return None
        response = HttpResponse(
            "The service is busy. Please try again shortly.\n",
            status=503,
            content_type="text/plain; charset=utf-8",
            headers={"Retry-After": str(self.retry_after), "Cache-Control": "no-store"},
        )
        # Django would log each 503 as an error, and so email the admins during an overload.
        log_response(
            "Service Unavailable (%s): %s",
            error.code,
            request.path,
            response=response,
            request=request,
            level="warning",
        )
        return response
