"""Data that released versions stored or sent must stay readable. Never edit a fixture."""

import json
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
RELEASE = "717d748"


def load_fixture(name):
    return json.loads((FIXTURES / name).read_text())
