"""Turn findings and sections into one self-contained HTML file."""

import base64
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from emucal.findings import QUESTIONS, Finding, answer
from emucal.storage import atomic
from emucal.tables.digits import as_text

MAX_ROWS = 40
DPI = 90


@dataclass(frozen=True)
class Section:
    """Plain text, a table (its index is shown), and figures with their captions."""

    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    figures: Sequence[tuple[str, Figure]] = ()
    findings: Sequence[Finding] = ()  # for the verdict, beside those that the result recorded


def png(figure: Figure) -> bytes:
    """The figure with a small palette, which a plot hardly needs more than."""
    # Not savefig, which would go through the whole figure once more to lay it out.
    figure.set_dpi(DPI)
    canvas, small = FigureCanvasAgg(figure), io.BytesIO()
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(small, "png")
    return small.getvalue()


def write_page(
    path: str | os.PathLike[str],
    title: str,
    findings: Sequence[Finding],
    sections: Sequence[Section],
    footer: str = "",
) -> None:
    environment = Environment(loader=PackageLoader("emucal.reports", "."), autoescape=True)
    environment.filters["png"] = lambda figure: base64.b64encode(png(figure)).decode()
    environment.filters |= {"as_text": as_text, "answer": answer}
    findings = [*findings, *(finding for section in sections for finding in section.findings)]
    verdict = {
        question: answers
        for key, question in QUESTIONS.items()
        if (answers := [finding for finding in dict.fromkeys(findings) if finding.question == key])
    }
    page = environment.get_template("page.html").render(
        title=title, verdict=verdict, sections=sections, footer=footer, max_rows=MAX_ROWS
    )
    with atomic(path, "report") as temporary:
        temporary.write_text(page, encoding="utf-8")
