"""The HTML report: one file, with no script and nothing to fetch."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from benches.blowup import plots
from benches.blowup.summary import Summary


def write(summaries: Sequence[Summary], folder: Path) -> Path:
    """Also writes each plot beside the report, for use elsewhere."""
    sections = []
    for summary in summaries:
        images = []
        for plot in summary.plots:
            svg = plots.svg(plot).encode()
            name = re.sub(r"\W+", "-", summary.title).strip("-")[-100:]
            (folder / f"{name}.svg").write_bytes(svg)
            images.append((plot.title, base64.b64encode(svg).decode()))
        sections.append((summary, images))
    source = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    page = folder / "report.html"
    page.write_text(jinja2.Template(source, autoescape=True).render(sections=sections), "utf-8")
    return page
