"""Install portensor with no extras, from a wheel and from a git URL, and follow the README."""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: What to run to meet the lack of each extra.
NEEDING = {
    "safetensors": ["-c", "import portensor as pt; pt.io.save('file', {})"],
    "scipy": ["-c", "import numpy as np, portensor as pt; pt.optim.minimize(np.sum, np.ones(1))"],
    "conformance": ["-m", "portensor_conformance"],
}


def main() -> None:
    example = re.findall(r"```pycon\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[
        0
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "example.txt").write_text(example, encoding="utf-8")
        subprocess.run([sys.executable, "-m", "build", "--quiet", "--wheel", "-o", folder, ROOT], check=True)
        sources = {"wheel": str(next(folder.glob("*.whl"))), "git": f"git+{ROOT.as_uri()}"}
        for kind, source in sources.items():
            venv.create(folder / kind, with_pip=True)
            python = folder / kind / "bin" / "python"
            subprocess.run([python, "-m", "pip", "install", "--quiet", source], check=True)
            subprocess.run([python, "-I", "-m", "doctest", "example.txt"], cwd=folder, check=True)
            print(f"installed from {kind}: the README's first example runs")
        for extra, arguments in NEEDING.items():
            done = subprocess.run([python, "-I", *arguments], cwd=folder, capture_output=True, text=True)
            if not done.returncode or f"[{extra}]" not in done.stderr.splitlines()[-1]:
                sys.exit(f"the error does not name the missing {extra} extra:\n{done.stderr}")


if __name__ == "__main__":
    main()
