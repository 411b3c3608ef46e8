import subprocess
import sys

from tests.support.project import ROOT


def test_mypy_rejects_invalid_enqueue_arguments():
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "tests/e2e/typing_sample.py",
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
