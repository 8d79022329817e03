"""Print docs/numpy.md, from the table of NumPy's functions."""

import textwrap
from collections import defaultdict

import portensor  # noqa: F401  It fills the table.
from portensor.frontend.decompositions.numpy import TABLE
from portensor.frontend.decompositions.numpy.advice import INSTEAD, limits, spelled

INTRODUCTION = """\
# NumPy under the transforms

You can call the functions, methods and ufunc methods on this page inside `pt.grad`, `pt.vmap`, `pt.jit`
and the other transforms. They work on NumPy arrays, and on Dask arrays, which stay lazy. On torch or JAX
arrays, use `pt.array_namespace` instead. `tools/write_numpy_page.py` generates this page.

```pycon
>>> def energy(x):
...     return np.trapezoid(np.gradient(np.pad(x, 1, "edge")) ** 2)
>>> pt.grad(energy)(np.asarray([0.0, 1.0, 3.0]))
array([-2. , -0.5,  2.5])
```

- A result has NumPy's shape and dtype. It is a scalar or a view where NumPy's is. Values agree up to
  rounding, and NumPy's warnings, such as the one for an empty slice, are not repeated. `np.linalg.eig` and
  `np.linalg.eigvals` always give complex results.
- `out=` works by keyword, with an array that was made inside the function. So do the functions that write in
  place.
- An argument that decides a shape, such as the indices of `np.split`, must have a known value.
- A Dask array has no views, so a write to a slice does not reach the array that it is taken from. It has
  only Dask's methods. Under `pt.fuse`, Dask's own function runs where it takes the call, so `np.linalg.svd`
  has Dask's signs and shapes, and a write that cannot be made raises `TypeError`.
- NumPy itself runs any other call. `pt.vmap` then loops over the examples, and `pt.grad` raises
  `pt.GradientError` if the call would lose a derivative.
- portensor cannot intercept a call whose traced values are all inside a list, as in `np.sum([a, b])`. Use
  `np.stack([a, b])` first.
- Nor can it intercept `np.asarray(x)`, `np.r_[x, 1]` or a method of a plain array, such as `plain.dot(x)`.
  Write `np.concatenate([x, [1]])` and `np.dot(plain, x)`.
- In SciPy it can intercept only ufuncs. For `logsumexp` and `polygamma`, use [`pt.special`](special.md).
"""


def paragraph(names):
    return textwrap.fill(", ".join([f"`{name}`" for name in names]), 120)


def main():
    print(INTRODUCTION)
    families, notes = defaultdict(list), defaultdict(list)
    for entry in sorted(TABLE.values(), key=lambda entry: spelled(entry.name)):
        families[entry.family].append(spelled(entry.name))
        if entry.function and entry.function.__doc__:
            notes[entry.family, limits(entry)].append(spelled(entry.name))
    for family, names in sorted(families.items()):
        print(f"## {family}\n\n{paragraph(names)}\n")
        rows = [(limited, note) for (title, note), limited in notes.items() if title == family]
        if rows:
            print("| Function | Limit |\n|---|---|")
            for limited, note in rows:
                print(f"| {', '.join([f'`{name}`' for name in limited])} | {note} |")
            print()
    print("## Calls that have no derivative\n\n| Call | Use instead |\n|---|---|")
    for name, instead in sorted(INSTEAD.items()):
        print(f"| `{spelled(name)}` | {instead} |")


if __name__ == "__main__":
    main()
