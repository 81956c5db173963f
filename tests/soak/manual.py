"""Runs each study in the documentation, with minimal training."""

from tests.manual import find_examples, populate_directory, write_study
from tests.search.conftest import run_command

_OVERRIDES = ["--set=teacher.images=640", "--set=train.images=128", "--set=train.rungs=1"]


def run_check(directory):
    names_by_text = {text: name for name, text in find_examples("yaml").items()}  # runs a repeated example once
    for text, name in names_by_text.items():
        working_directory = populate_directory(directory / name)
        study_path = write_study(text.replace("~/", ""), working_directory)
        process = run_command("run", study_path, "--trials", 2, *_OVERRIDES, cwd=working_directory)
        assert process.returncode == 0 and "failed" not in process.stderr, (name, process.stderr)
    return f"{len(names_by_text)} studies"
