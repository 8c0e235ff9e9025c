import pytest
import torch

from anytune.models.loading.load import load_model, read_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.models.parts import Parts, borrowing
from tests import methods

CPU, IDS = torch.device("cpu"), torch.tensor([[5, 80, 7, 2]])


@pytest.mark.parametrize(
    ("config", "quantize"), [({}, "none"), ({}, "nf4"), (methods.GPT2, "int8"), ({"family": "mixtral"}, "none")]
)
def test_each_process_loads_its_own_weights_alone_and_borrows_a_layer_at_a_time(model_folder, config, quantize):
    source, storage = find_model(str(model_folder(**config))), Storage(CPU, torch.float32, quantize)
    everyone = [Parts(source.meta_model(), rank, 2, CPU) for rank in range(2)]
    model, _ = (read_model(source, storage, False, False, parts) for parts in everyone)
    whole, kept = load_model(source, storage), everyone[0].owned | everyone[1].owned

    def on_model():
        return [name for name in kept if model.get_parameter(name).untyped_storage().nbytes() > 4]

    large = {name for name, x in whole.named_parameters() if x.ndim > 1 and (".layers." in name or ".h." in name)}
    assert kept.keys() == {name for name in large if "gate.weight" not in name} and not on_model()
    first, second = (sum(x.nbytes for x in parts.owned.values()) for parts in everyone)
    assert first + second == sum(whole.get_parameter(name).nbytes for name in kept) and 0.5 < first / second < 2

    def fetch(names):
        assert not on_model()
        return [kept[name] for name in names]

    with torch.no_grad(), borrowing(model, everyone[0].layers, fetch):
        torch.testing.assert_close(model(IDS).logits, whole(IDS).logits)
    assert not on_model()
