"""The installed entry point of the `search` command. It needs only the standard library to report a partial install."""

import re
import sys


def list_missing_requirements() -> list[str]:
    """Return the names of the distribution's requirements that are not installed. Extras are not required."""
    from importlib import metadata

    try:
        requirements = metadata.requires("convsearch") or []
    except metadata.PackageNotFoundError:
        return []
    names = [re.split(r"[^\w.-]", requirement)[0] for requirement in requirements if ";" not in requirement]
    return [name for name in names if not any(metadata.distributions(name=name))]


def main() -> None:
    try:
        from search import cli

        cli.main()
    except ModuleNotFoundError:
        missing_names = list_missing_requirements()
        if not missing_names:
            raise
        sys.exit(
            f"The search command needs packages that are not installed: {', '.join(missing_names)}. "
            "In a clone of ConvSearch, `pip install .` adds them. `layers.load` does not need this command."
        )


if __name__ == "__main__":
    main()
