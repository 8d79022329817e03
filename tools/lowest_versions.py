"""Print the oldest versions that pyproject.toml allows, for the package and for some extras."""

import sys
import tomllib
from pathlib import Path


def main(extras: list[str]) -> None:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    optional = [each for extra in extras for each in project["optional-dependencies"][extra]]
    for requirement in project["dependencies"] + optional:
        print(requirement.replace(">=", "=="))


if __name__ == "__main__":
    main(sys.argv[1:])
