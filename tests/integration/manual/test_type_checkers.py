"""What mypy and pyright make of a user's subclass."""

import json
import subprocess
import sys

import pytest
from support.scripts import ROOT


@pytest.fixture
def check(tmp_path):
    (tmp_path / "user.py").write_text(
        "import freezable\n"
        "class Net(freezable.FreezableModule):\n"
        "    def __init__(self, width: int) -> None: ...\n"
        "Net('wide')\n"
        "with Net(1).freeze('a', ['b'], eval='a').as_frozen() as net:\n"
        "    reveal_type(freezable.unfreeze(net))\n"
    )

    def run(*checker):
        command = [sys.executable, "-m", *checker, tmp_path / "user.py"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout

    return run


@pytest.mark.slow
def test_mypy_checks_constructors_and_follows_self(check):
    lines = check("mypy").splitlines()
    assert 'user.py:4: error: Argument 1 to "Net" has incompatible type "str"' in lines[0]
    assert 'Revealed type is "user.Net"' in lines[1]
    assert lines[2].startswith("Found 1 error")


@pytest.mark.slow
def test_pyright_does_too(check):
    report = json.loads(check("pyright", "--outputjson", "--pythonpath", sys.executable))
    error, note = report["generalDiagnostics"]
    assert (error["rule"], error["range"]["start"]["line"]) == ("reportArgumentType", 3)
    assert note["message"].endswith('is "Net"')
