from pathlib import Path

import pytest


@pytest.hookimpl(tryfirst=True)  # The marker must be added before `-m` selects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.slow)
