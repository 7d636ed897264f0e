"""Writes a report: one HTML file, with its data, script and style inside it."""

import base64
import hashlib
import html
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jaxagents.runs.comparison.arms import Arms, pool_seeds
from jaxagents.runs.logs.reader import LoggedRun, find_runs
from jaxagents.runs.report.content import of_arms, of_run
from jaxagents.support.files import write_text
from jaxagents.support.secrets import masked

_HERE = Path(__file__).parent
_SCRIPTS = ("elements", "address", "charts", "tree", "explorer", "idle", "page")
_OPENING = (
    '<!doctype html><html lang="en"><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width">'
    '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; '
    "img-src data:; style-src 'unsafe-inline'; script-src 'sha256-"
)
"""The text that every report begins with. It tells a report from a page of the user's."""


def write_report(paths: Sequence[Path], out: Path) -> None:
    """Writes the page of the one run in these folders, or a comparison if they hold several."""
    runs = find_runs(paths)
    if len(runs) == 1:
        write_text(out, _page(of_run(runs[0])))
    else:
        write_comparison(pool_seeds(runs), out)


def write_comparison(arms: Arms, out: Path, reach: float | None = None) -> None:
    """Writes a comparison's page, and a page for each of its runs in the folder `STEM-runs`.

    A run's own `report.html` would not do. It may be stale, in a bucket or not ours to write, and
    it could link back to only one comparison.
    """
    links = []
    for number, run in enumerate(itertools.chain(*arms.values()), 1):
        file = report_file(out.with_name(f"{out.stem}-runs"), f"run-{number}")
        write_text(file, _page(of_run(run) | {"comparison": f"../{quote(os.fsencode(out.name))}"}))
        links.append(quote(os.fsencode(file.relative_to(out.parent))))
    write_text(out, _page(of_arms(arms, links, reach)))


def may_replace(file: Path) -> bool:
    """Returns whether a report may be written here: nothing is there, or an earlier report."""
    if not file.is_file():
        return not os.path.lexists(file)
    with file.open("rb") as stream:
        return stream.read(len(_OPENING)) in (b"", _OPENING.encode())


def report_file(folder: Path, name: str = "report") -> Path:
    """Returns `NAME.html` in the folder, or `NAME-2.html` and so on if that is the user's own."""
    numbered = (f"{name}-{number}.html" for number in itertools.count(2))
    files = (folder / file for file in itertools.chain([f"{name}.html"], numbered))
    return next(filter(may_replace, files))


def render(folder: Path) -> str:
    """Returns the HTML of a run's page."""
    return _page(of_run(LoggedRun(folder)))


def _page(data: dict[str, Any]) -> str:
    """Returns the HTML of a page that draws `data`, with its secrets masked."""
    # Python writes NaN into JSON, and a browser refuses it, so it becomes null.
    data = json.loads(json.dumps(masked(data)), parse_constant=lambda name: None)
    script = "".join((_HERE / f"{name}.js").read_text() for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # No text can end the data's element, and the page may run no script but its own.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f"{_OPENING}{digest}'\">"
        f'<link rel="icon" href="data:,"><title>{html.escape(data["title"])} - jaxagents</title>'
        f"<style>{(_HERE / 'page.css').read_text()}</style><main></main>"
        f'<script type="application/json" id="data">{embedded}</script>'
        f"<script>{script}</script></html>"
    )
