import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [Requirement(text) for text in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["openvino"]]


@pytest.mark.parametrize(
    ("name", "failing_version", "working_version"),
    [
        ("typer", "0.18.0", "0.19.0"),  # Literal options
        ("sqlalchemy", "2.0.99", "2.1.0"),  # percent-encoded database paths
        ("openvino-telemetry", "2025.2.0", "2026.5.0"),  # the opt-out variable
    ],
)
def test_lower_bounds_exclude_versions_that_fail(name, failing_version, working_version):
    (requirement,) = (requirement for requirement in REQUIREMENTS if requirement.name == name)
    assert failing_version not in requirement.specifier
    assert working_version in requirement.specifier
