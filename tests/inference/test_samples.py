"""The report's samples: completions before and after training."""

import pytest
import torch

import anytune
from anytune.data.splits import encoder_for, read_splits
from anytune.inference import samples
from anytune.models.adapters.lora import attach, new_lora
from anytune.models.adapters.targets import resolve_targets
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.models.network import prepare_network
from anytune.recipe.files import make_recipe
from tests import new_tokens, oracle, tiny
from tests.resuming import record_of

ROWS = [{"prompt": f"the {word}", "completion": f"{word} at dawn"} for word in tiny.WORDS]


class Ended:
    """A model with an adapter that has moved from its start."""

    def __init__(self, folder, data=ROWS, **keys):
        recipe = make_recipe(None, {"model": folder, "data": data, "system": "cold grey water", **keys})
        source = find_model(recipe.model, None, False)
        self.encoder = encoder_for(recipe, source.tokenizer(None))
        self.splits, _ = read_splits(recipe, source, self.encoder)
        model = load_model(source, Storage(torch.device("cpu"), torch.float32), False, False)
        self.start = new_lora(model, resolve_targets(model, ["all-linear", "lm_head"]), 4, 8, seed=0)
        self.result = attach(model, self.start, dropout=0.5)
        self.network = prepare_network(model.eval())
        for weights in self.result.modules.values():
            weights.b.data.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
        model.train()

    def samples(self, count=2, seconds=1e4, limit=1 << 40):
        return samples.generate_samples(
            self.network, self.start, self.result, self.splits, self.encoder, count, seconds, limit
        )

    def weights(self):
        return [(x.data_ptr(), x.tolist()) for x in self.result.trained_tensors().values()]


def test_before_is_the_base_and_after_is_the_result_which_stays_as_it_was(model_folder):
    ended = Ended(model_folder(), eval_split=0.3)
    weights, state = ended.weights(), torch.get_rng_state()
    found = ended.samples()
    assert ended.weights() == weights and ended.network.model.training and torch.equal(torch.get_rng_state(), state)
    held_out = {x.origin: x for x in ended.splits.held_out}
    assert len({sample["origin"] for sample in found}) == 2
    for sample in found:
        row = ROWS[int(sample["origin"].split()[-1]) - 1]
        assert (sample["prompt"], sample["expected"], sample["held_out"]) == (row["prompt"], row["completion"], True)
    example = held_out[found[0]["origin"]]
    prompt = torch.tensor([example.input_ids[: next(i for i, x in enumerate(example.labels) if x != -100)]])
    for model, answer in ((oracle.base_model(model_folder()), "before"), (ended.network.model.eval(), "after")):
        ids = model.generate(prompt, do_sample=False, max_new_tokens=24)[0, prompt.shape[1] :].tolist()
        text = ended.encoder.replies.shown(ended.encoder.replies.decoded(ids)).strip()
        assert found[0][answer] == {"text": text, "finished": ids[-1] == 2}
    assert found[0]["before"] != found[0]["after"]


@pytest.mark.slow
def test_a_text_is_continued_and_a_chat_trained_whole_is_answered(model_folder):
    (text,) = Ended(model_folder(), [{"text": "the ship sails north and gulls follow"}] * 3).samples(seconds=0)
    assert (text["kind"], text["held_out"]) == ("continuation", False)
    assert f"{text['prompt']} {text['expected']}" == "the ship sails north and gulls follow"
    (chat,) = Ended(model_folder(), ROWS[1:2], train_on="all").samples(seconds=0)
    assert (chat["kind"], chat["prompt"], chat["expected"]) == ("answer", "the ship", "ship at dawn")


@pytest.mark.slow
@pytest.mark.filterwarnings("error:An output with one or more elements was resized")
def test_an_adapted_head_that_grew_with_the_vocabulary_answers_before_and_after(recipe, tmp_path):
    keys = {"model": new_tokens.save_model(tmp_path / "model"), "targets": "lm_head,q_proj", "samples": 1}
    (sample,) = record_of(anytune.train(**recipe | keys).path)["samples"]
    assert sample["before"] and sample["after"]


def test_a_failure_is_noted_and_keeps_the_weights_and_what_there_is(model_folder, capsys):
    ended = Ended(model_folder())
    weights, head = ended.weights(), ended.network.model.lm_head

    def fail_before_training(*_):
        if not head.lora_B.weight.any():
            raise ValueError("no such luck")

    head.register_forward_pre_hook(fail_before_training)
    assert [(bool(x["after"]), x["before"]) for x in ended.samples(seconds=0)] == [(True, None)] * 2
    assert ended.weights() == weights and "ValueError: no such luck" in capsys.readouterr().err


def test_answers_that_there_is_no_time_for_are_noted(model_folder, capsys, monkeypatch):
    # They then take several batches, whatever this process has held before.
    monkeypatch.setattr(samples, "_spare_bytes", lambda _: 0)
    ended = Ended(model_folder(), kernels="reference", system="cold " * 100)
    assert ended.samples(count=0) == []
    found = ended.samples(count=13, seconds=0)
    assert 0 < len(found) < 13 and all(x["before"] and x["after"] for x in found)
    assert f"time for {len(found)} of 13" in capsys.readouterr().err


@pytest.mark.parametrize(("trained", "allowed"), [(1, 0.1), (60, 4), (1000, 20), (1e5, 60)])
def test_the_time_allowed(trained, allowed):
    assert samples.seconds_allowed(trained) == pytest.approx(allowed)


@pytest.mark.full
def test_a_prompt_too_long_for_the_memory_limit_is_left_out(model_folder, capsys):
    ended = Ended(model_folder(max_position_embeddings=512), system="cold " * 250)
    assert ended.samples(1, seconds=0) and ended.samples(1, seconds=0, limit=1) == []
    assert "1 of 1 sample prompts are too long" in capsys.readouterr().err
