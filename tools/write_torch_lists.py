"""Write the end of docs/nn.md from the table of torch's functions. With --check, only compare it."""

import sys
from collections import defaultdict
from pathlib import Path

import portensor  # noqa: F401  It fills the table.
from portensor.frontend.decompositions.torch_advice import limits
from portensor.frontend.decompositions.torch_functions import TORCH_FUNCTIONS, TORCH_INSTEAD

PAGE = Path(__file__).parent.parent / "docs/nn.md"
MARK = "<!-- tools/write_torch_lists.py writes the rest of this page. -->\n"
RUNNERS = {
    "elementwise": "The op, under every transform",
    "op": "The op, under every transform",
    "batched": "The op under `vmap`, and torch under `fuse` and `jit`",
    "torch": "torch",
}


def table(heads, pairs):
    """Return a row for each text, beside the names that have it."""
    rows = defaultdict(list)
    for name, text in sorted(pairs):
        rows[text].append(f"`x{name}`" if name[0] == "." else f"`{name}`")
    lines = [f"| {', '.join(names)} | {text} |\n" for text, names in rows.items() if text]
    return f"\n| {heads} |\n|---|---|\n" + "".join(lines)


def main():
    old, entries = PAGE.read_text(), TORCH_FUNCTIONS.values()
    new = old[: old.index(MARK)] + MARK
    new += table("Functions | Without a derivative, run by", [(e.name, RUNNERS[e.runner]) for e in entries])
    new += table("Function | Limit", [(e.name, limits(e)) for e in entries])
    new += "\n## What is left out\n\nThese have no op, and `pt.grad` refuses most of them.\n"
    new += table("Function | Use instead", TORCH_INSTEAD.items())
    if "--check" not in sys.argv:
        PAGE.write_text(new)
    elif new != old:
        sys.exit("docs/nn.md is out of date; run make docs")


if __name__ == "__main__":
    main()
