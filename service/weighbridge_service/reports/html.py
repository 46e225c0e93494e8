"""Renders a page as one file that embeds the dashboard's modules and loads nothing else."""

import base64
import json
import re

from weighbridge.contract.job import Job
from weighbridge.contract.report import Report
from weighbridge_service.dashboard import STATIC_FOLDER

_STYLES = ("base.css", "widgets.css", "report.css", "comparison.css")
_IMPORT = re.compile(r'^(import [^;]+ from ")\./(\w+\.js)";$', re.MULTILINE)
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'; img-src data:"
)


def html_report(job: Job, report: Report) -> str:
    # A webhook's address may hold a secret, and reports get passed around.
    shown = job.model_dump(mode="json", exclude={"request": {"webhook"}})
    figures = report.model_dump(mode="json", exclude={"request"})
    return html_page("report", json.dumps({"job": shown, "report": figures}))


def html_page(kind: str, data: str) -> str:
    """The module `saved_<kind>.js` draws the page from the JSON in `data`."""
    entry = f"saved_{kind}.js"
    data = data.replace("<", "\\u003c")  # No text may end the script element.
    styles = "".join(_read(name) for name in _STYLES)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>Weighbridge {kind}</title>
<link rel="icon" href="{_data_url("image/svg+xml", _read("icon.svg"))}">
<style>{styles}</style>
<main><noscript>This {kind} needs JavaScript. The Markdown one does not.</noscript></main>
<script type="application/json" id="data">{data}</script>
<script type="importmap">{json.dumps({"imports": _modules(entry)})}</script>
<script type="module">import "{entry}";</script>
</html>
"""


def _modules(entry: str) -> dict[str, str]:
    """Returns an import map of data URLs. These have no folder, so imports become bare names."""
    modules: dict[str, str] = {}
    wanted = {entry}
    while missing := sorted(wanted - modules.keys()):
        for name in missing:
            source = _read(name)
            wanted |= {imported for _, imported in _IMPORT.findall(source)}
            modules[name] = _data_url("text/javascript", _IMPORT.sub(r'\1\2";', source))
    return modules


def _read(name: str) -> str:
    return (STATIC_FOLDER / name).read_text(encoding="utf-8")


def _data_url(media_type: str, text: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(text.encode()).decode()}"
