import os
import subprocess
import sys

from outcomes import never_ran

CONFTEST = """
import outcomes

def pytest_configure(config):
    config.pluginmanager.register(outcomes.Recorder(config.rootpath / "seen"))
"""
TESTS = """
import os, pytest

def test_runs(): pass
def test_skips(): pytest.skip("no reason")
def test_skips_once(): pytest.skip() if os.environ["ENV"] == "first" else None
def test_skips_and_is_left_out(): pytest.skip() if os.environ["ENV"] == "first" else None
@pytest.mark.skip(reason="needs a GPU")
def test_on_a_gpu(): pass
"""


def test_finds_what_ran_in_no_environment(tmp_path, request):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_a.py").write_text(TESTS)
    (tmp_path / "test_b.py").write_text("import pytest\npytest.skip(allow_module_level=True)")
    shared = {"PYTHONPATH": str(request.path.parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    shared["PYTEST_ADDOPTS"] = ""
    for name, chosen in {"first": "test", "second": "not left_out"}.items():
        command = [sys.executable, "-m", "pytest", "-k", chosen]
        subprocess.run(command, cwd=tmp_path, env=os.environ | shared | {"ENV": name}, check=True)
    assert never_ran(tmp_path / "seen") == [
        "test_a.py::test_skips",
        "test_a.py::test_skips_and_is_left_out",
        "test_b.py",
    ]
