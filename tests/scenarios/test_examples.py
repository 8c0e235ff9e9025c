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
