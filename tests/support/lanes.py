"""A pytest plugin: selects a CI lane, and fails a run in which a test file ran nothing."""

from collections import defaultdict

import pytest
import torch

_outcomes_by_file = defaultdict(set)


def pytest_addoption(parser):
    parser.addoption("--lane", choices=["cpu", "nvidia", "rocm", "hcu"], help="run only this CI lane")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        lane = item.get_closest_marker("lane", pytest.mark.lane("cpu").mark).args[0]
        can_run = torch.cuda.is_available() or not item.get_closest_marker("gpu")
        return can_run and config.getoption("lane") in (None, lane)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if isinstance(collector, pytest.Module) and not report.failed and not report.result:
        report.outcome, report.longrepr = "failed", f"{collector.nodeid} holds no test that can run"
    return report


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _outcomes_by_file[report.nodeid.partition("::")[0]].add(report.outcome)


def pytest_sessionfinish(session):
    idle = [name for name, outcomes in _outcomes_by_file.items() if outcomes == {"skipped"}]
    if idle and not hasattr(session.config, "workerinput"):
        print(f"\nevery test was skipped in {', '.join(idle)}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
