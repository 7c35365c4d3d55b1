from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "workflows" / "notebooks").glob("*.ipynb"))


def test_the_notebooks_are_found():
    assert "own_simulator" in [path.stem for path in NOTEBOOKS]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_stores_no_outputs_and_runs_anywhere(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    nbclient.NotebookClient(notebook, timeout=None, startup_timeout=300).execute(cwd=str(tmp_path))
    outputs = [output for cell in code for output in cell.outputs]
    assert "EmucalWarning" not in "".join(output.get("text", "") for output in outputs)
    shown = [output.data for output in outputs if "data" in output]
    assert any("text/html" in data or "image/png" in data for data in shown)
    figures = [data for data in shown if data.get("text/plain", "").startswith("<Figure")]
    assert all("image/png" in data for data in figures)
