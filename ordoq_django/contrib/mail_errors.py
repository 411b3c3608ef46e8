"""Classifies the errors of SMTP and of Anymail's services, to decide whether to retry a mail."""

import smtplib

# Raised by requests, urllib3 and botocore when a request was sent and no response came.
_NO_RESPONSE_ERRORS = frozenset(
    ("ReadTimeout", "ReadTimeoutError", "ProtocolError", "ConnectionClosedError")
)
_RETRYABLE_STATUS_CODES = (408, 409, 425, 429)
# Amazon SES reports these temporary conditions with status 400.
_RETRYABLE_SES_CODES = ("LimitExceededException", "Throttling", "ThrottlingException")


def is_delivery_in_doubt(error: Exception) -> bool:
    """Return True if an HTTP service may have accepted the mail despite `error`."""
    cause = error.__cause__ or error
    class_names = {type(value).__name__ for value in (cause, *cause.args)}
    return bool(class_names & _NO_RESPONSE_ERRORS) or _get_status_code(error) in range(200, 300)


def is_permanent(error: Exception) -> bool:
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        return all(code >= 500 for code, _ in error.recipients.values())
    if isinstance(error, smtplib.SMTPResponseException):
        return error.smtp_code >= 500
    if (status_code := _get_status_code(error)) in range(400, 500):
        ses_code = _get_boto_field(error, "Error", "Code")
        return status_code not in _RETRYABLE_STATUS_CODES and ses_code not in _RETRYABLE_SES_CODES
    return type(error).__name__ == "AnymailRecipientsRefused"


def _get_status_code(error: Exception) -> object:
    status_code = getattr(error, "status_code", None)
    return status_code or _get_boto_field(error, "ResponseMetadata", "HTTPStatusCode")


def _get_boto_field(error: Exception, section: str, key: str) -> object:
    response = getattr(error, "response", None)
    return response.get(section, {}).get(key) if isinstance(response, dict) else None
