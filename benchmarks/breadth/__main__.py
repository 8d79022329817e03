"""Times a part of the breadth benchmark, and prints each timing as soon as it has it."""

import argparse

from .run import FORMS, INPUTS, timings

parser = argparse.ArgumentParser(prog="python -m benchmarks.breadth", description=__doc__)
parser.add_argument("ops", nargs="*", help="ops or families; by default, all")
parser.add_argument("--form", nargs="+", choices=FORMS, default=FORMS)
parser.add_argument("--input", nargs="+", choices=list(INPUTS), default=["large", "strided"])
arguments = parser.parse_args()
print(f"{'op':34}{'form':7}{'input':9}{'pass':10}{'ms':>9}{'by hand':>9}{'x by hand':>11}")
for row in timings(arguments.ops, arguments.form, arguments.input):
    way = "both ways" if row.backwards else "forwards"
    times = f"{1e3 * row.ours:9.2f}{1e3 * row.by_hand:9.2f}{row.ratio:11.2f}"
    print(f"{row.op:34}{row.form:7}{row.inputs:9}{way:10}{times}", flush=True)
