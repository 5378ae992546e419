"""The plugin behind `--passed`, with which several environments share one run of the tests."""


class PassedTests:
    """Leaves out the tests that `file` lists, and adds to it those that pass."""

    def __init__(self, file):
        self._file = file.absolute()
        self._earlier = set(file.read_text().splitlines()) if file.exists() else set()
        self._passed = set()

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in self._earlier])
        items[:] = [item for item in items if item.nodeid not in self._earlier]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self._passed.add(report.nodeid)
        elif report.failed:
            self._passed.discard(report.nodeid)

    def pytest_sessionfinish(self, session):
        if not hasattr(session.config, "workerinput"):  # Under xdist, the controller hears of every test.
            self._file.write_text("".join(f"{test}\n" for test in sorted(self._earlier | self._passed)))
