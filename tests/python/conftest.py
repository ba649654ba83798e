def pytest_collection_finish(session):
    print(f"\n1..{len(session.items)}")


def pytest_runtest_logreport(report):
    """TAP, beside pytest's own account of a failure."""
    if report.skipped:
        print(f"\nok - {report.nodeid} # skip {report.longrepr[2]}")
    elif report.failed or report.when == "call":
        print(f"\n{'not ok' if report.failed else 'ok'} - {report.nodeid}")
