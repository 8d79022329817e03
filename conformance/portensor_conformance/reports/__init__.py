"""A run as text for people and programs."""

from . import data, page

#: What writes a report, by its file's suffix.
FORMATS = {".json": data.as_json, ".html": page.as_html, ".xml": data.as_junit}
