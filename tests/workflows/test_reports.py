import re
from pathlib import Path

REPORTS = Path(__file__).parents[2] / "reports"


def test_the_page_links_every_figure_and_report_and_nothing_absent():
    page = (REPORTS / "README.md").read_text(encoding="utf-8")
    linked = set(re.findall(r"\]\(([^)#]+)", page))
    assert all((REPORTS / link).exists() for link in linked)
    assert {f"poster_{number}.png" for number in range(1, 8)} | {"demo.html"} <= linked
    assert {path.name for path in REPORTS.glob("slides_*")} <= linked


def test_the_folder_stays_small():
    assert sum(path.stat().st_size for path in REPORTS.rglob("*")) < 2_500_000
