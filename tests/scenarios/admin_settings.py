"""The example project's settings, adapted for the browser tests."""

# ruff: noqa: F403, F405
from django.utils.csp import CSP

from example_project.settings import *

ORDOQ_RUNTIME_DIR = PROJECT_DIRECTORY = DATA_DIR
INSTALLED_APPS += ["tests.project"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
if (PROJECT_DIRECTORY / "csp").exists():
    MIDDLEWARE += ["django.middleware.csp.ContentSecurityPolicyMiddleware"]
    SECURE_CSP = {"script-src": [CSP.NONCE]}
    TEMPLATES[0]["OPTIONS"]["context_processors"] += ["django.template.context_processors.csp"]
