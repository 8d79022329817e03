"""The entry point of ``portensor-conformance`` and ``python -m portensor_conformance``."""

import os
import sys
import tempfile

from .installation import require_extra


def main() -> int:
    try:
        require_extra()
    except ModuleNotFoundError as error:
        print(error, file=sys.stderr)
        return 2
    from .command import run

    # Hypothesis would leave a cache in the current folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", folder)
        return run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
