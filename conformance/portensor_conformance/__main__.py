"""The entry point of ``portensor-conformance`` and ``python -m portensor_conformance``."""

import sys

from .installation import require_extra


def main() -> int:
    try:
        require_extra()
    except ModuleNotFoundError as error:
        print(error, file=sys.stderr)
        return 2
    from .command import run

    return run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
