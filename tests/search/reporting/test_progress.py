import pytest

from search.reporting.progress import Progress
from search.storage.results import Results
from search.storage.run_directory import RunDirectory
from search.system.logs import log_to_file, log_to_stderr

EVENTS = ["Decoding: 10%", "a note", "Searching", "Trial 3 failed: a cause"]


def report_events(directory, quiet):
    run_directory = RunDirectory(directory)
    with Progress(run_directory, None, quiet) as progress:
        progress.set_status("Decoding: 10%")
        progress.set_status("Decoding: 20%")
        progress.print_note("a note")
        progress.set_status("Searching")
        progress.show_results(Results(run_directory, failures={3: "a cause"}), 3, 1, 0)


@pytest.mark.parametrize("quiet", [True, False])
def test_stages_notes_and_trials_are_logged_but_details_are_not(tmp_path, capsys, quiet):
    with log_to_file(tmp_path / "search.log"):
        report_events(tmp_path, quiet)
    records = (tmp_path / "search.log").read_text().splitlines()
    assert [record.split(": ", 1)[1] for record in records] == EVENTS
    printed_lines = capsys.readouterr().err.splitlines()
    assert [line.split(maxsplit=1)[1] for line in printed_lines] == ([] if quiet else EVENTS)


def test_events_are_printed_once_while_logging_to_stderr(tmp_path, capsys):
    with log_to_stderr():
        report_events(tmp_path, quiet=False)
    assert [line.split(": ", 1)[1] for line in capsys.readouterr().err.splitlines()] == EVENTS
