import re
import runpy
from pathlib import Path

import pytest

from tests import oracle

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.any_device
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_lowers_its_loss_and_saves_an_adapter(example, model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [example.name, str(model_folder()), str(tmp_path)])
    runpy.run_path(str(example))
    losses = [float(loss) for loss in re.findall(r"\bloss\W+([\d.]+)", capsys.readouterr().out)]
    assert len(losses) == 10 and losses[-1] < losses[0]
    assert any(
        x.any()
        for name, x in oracle.trainable(oracle.adapted_model(model_folder(), tmp_path)).items()
        if "lora_B" in name
    )


@pytest.mark.slow
def test_the_notebook_runs_in_jupyter_and_shows_a_bar_curves_and_labels(model_folder, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(EXAMPLES[0].with_name("classifier.ipynb"), as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(model_folder())))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    shown = [x["data"].get("text/html", "") for cell in notebook.cells for x in cell.get("outputs", ()) if "data" in x]
    assert [x.startswith('<progress value="25" max="25">') for x in shown if "step " in x and "<progress" in x] == [
        True
    ]
    assert any("<svg" in x and "Held-out accuracy" in x for x in shown)
    assert "confidence" in shown[-1] and len(re.findall("<td>(delivery|refund|damage)</td>", shown[-1])) == 2
