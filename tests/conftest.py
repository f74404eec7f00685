import os
import re
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.support import FORMS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the long form of the fault tests")
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks its extra")


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


@pytest.fixture
def path(tmp_path):
    """Where a test's array goes; nothing is there yet."""
    return tmp_path / "array.tastore"


@pytest.fixture(params=FORMS.values(), ids=FORMS)
def form(request):
    """Each layout, with and without compression."""
    return request.param


@pytest.fixture(scope="session", autouse=True)
def temporary_arrays_stay_in_the_test_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "TMPDIR", str(tmp_path_factory.mktemp("scratch")))
        patch.setattr("tempfile.tempdir", None)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failed_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failed_if_skipped((yield), item.config)


def pytest_terminal_summary(terminalreporter):
    """Give one line for all missing packages. pytest's -rs gives one for each place in the code."""
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ")
        for report in terminalreporter.stats.get("skipped", [])
    )
    missing = set()
    for reason, count in sorted(reasons.items()):
        if match := re.match(r"could not import '.*?': .*?No module named '(\w+)", reason):
            missing.add(match[1])
        else:
            terminalreporter.write_line(f"Skipped {count}: {reason}")
    if missing:
        terminalreporter.write_line(f"Skipped the tests that need: {', '.join(sorted(missing))}.")
        terminalreporter.write_line('To run them: pip install ".[dev]". To list them: pytest -rs.')


def failed_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome = "failed"
    return report
