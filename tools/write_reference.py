"""Print the reference page, made from the public functions' signatures and docstrings."""

import inspect
import re
from collections.abc import Iterator
from types import ModuleType

import portensor as pt


def _markdown(docstring: str) -> str:
    text, *sections = re.split(r"\n(\w+)\n-{3,}\n", docstring.replace("``", "`"))
    parts = [text.strip()]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body.strip()}\n```")
        else:
            entries = re.findall(r"^(\S.*?) : (.*)((?:\n .*)*)", body, re.MULTILINE)
            lines = [
                f"- `{name}` ({kind})" + (meaning and ": " + " ".join(meaning.split()))
                for name, kind, meaning in entries
            ]
            parts.append("\n".join(lines))
    return "\n\n".join(parts)


def _entries(module: ModuleType, prefix: str) -> Iterator[str]:
    values = {name: getattr(module, name) for name in module.__all__}
    alike: dict[str | None, list[str]] = {}  # The 1d, 2d and 3d forms of an op have one docstring.
    for name, value in sorted(values.items(), key=lambda item: inspect.ismodule(item[1])):
        alike.setdefault(inspect.getdoc(value), []).append(name)
    for names in alike.values():
        name, value = names[0], values[names[0]]
        if inspect.ismodule(value):
            yield from _entries(value, f"{prefix}.{name}")
            continue
        error = inspect.isclass(value) and issubclass(value, Exception)
        parameters = [] if error else inspect.signature(value).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        heading = f"{name}({value.__base__.__name__})" if error else f"{name}{signature}"
        text = _markdown(inspect.getdoc(value) or "")
        title = ", ".join(f"{prefix}.{each}" for each in names)
        yield f"## {title}\n\n`{heading}`\n\n{text}"


if __name__ == "__main__":
    print("# Reference\n\n`make docs` generates this page from the docstrings.\n")
    print("\n\n".join(_entries(pt, "pt")))
