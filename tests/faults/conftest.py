from collections import Counter

import pytest


@pytest.fixture
def tally(request):
    """Count trials of some kind towards the totals that the long form prints."""
    return lambda kind, count: request.node.user_properties.append((f"faults: {kind}", count))


def pytest_terminal_summary(terminalreporter, config):
    totals = Counter()
    for report in terminalreporter.getreports("passed"):
        totals.update({key: n for key, n in report.user_properties if key.startswith("faults: ")})
    if config.getoption("--long"):
        for key, total in sorted(totals.items()):
            terminalreporter.write_line(f"{key}: {total:,}")
