"""`pytest --quick` runs the tests that stay in one process, less those that are marked `slow`."""

import sys

import pytest

LEFT_OUT = ("slow", "mooncake", "gpu")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help=__doc__)


def pytest_configure(config):
    if config.getoption("quick"):
        sys.addaudithook(skip_at_a_start)


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
        items[:] = [item for item in items if not is_left_out(item)]


def is_left_out(item):
    return any(map(item.get_closest_marker, LEFT_OUT))


def skip_at_a_start(event, arguments):
    """A server, an engine or a rank takes seconds to start, so a test that starts one needs no marker."""
    if event == "subprocess.Popen" and arguments[0] == sys.executable and "-m" in arguments[1]:
        pytest.skip("starts another process")
