import pytest

from anytune import InputError
from tests.recipe import test_torchtune
from tests.recipe.test_torchtune import DATA, LLAMA2, LOCAL
from tests.recipe.theirs import EARLY_TORCHTUNE, TORCHTUNE_DPO

COLUMNS = {"prompt": "question", "chosen": "response_j", "rejected": "response_k"}
PAIR = {"chosen": "chosen", "rejected": "rejected"}
MEANT = test_torchtune.MEANT | {
    "objective": "dpo",
    "beta": 0.3,
    "data": "hf://datasets/lvwerra/stack-exchange-paired/data/rl",
    "columns": COLUMNS,
    "train_on": "assistant",
    "alpaca_preamble": False,
}
WITH_REFERENCE = f"""{TORCHTUNE_DPO}
ref_checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: bases/harbour/
  checkpoint_files: [model.safetensors]
  model_type: LLAMA3
"""

HONOURED = {
    "": {},
    "~loss.beta dataset.train_on_input=True": {"beta": 0.1},
    LLAMA2: {"chat_template": "llama2"},
    "dataset.column_map.prompt=ask": {"columns": {"prompt": "ask", **PAIR}},
    f"dataset={DATA}.hh_rlhf_helpful_dataset": {"data": "RLHFlow/HH-RLHF-Helpful-standard", "columns": PAIR},
    f"dataset={DATA}.preference_dataset {LOCAL} dataset.column_map.chosen=good dataset.column_map.rejected=bad": {
        "data": "rows.json",
        "columns": {"chosen": "good", "rejected": "bad"},
    },
}


@pytest.mark.parametrize("edits", HONOURED)
def test_what_is_honoured(resolve, edits):
    assert resolve(WITH_REFERENCE, *edits.split()) == MEANT | HONOURED[edits]


def test_the_early_form_words_the_question(resolve):
    edits = "loss=torchtune.modules.loss.DPOLoss", "loss.loss_type=sigmoid", "~dataset.use_clean"
    early = resolve(EARLY_TORCHTUNE, *edits, f"dataset={DATA}.stack_exchanged_paired_dataset")
    assert (early["objective"], early["chat_template"]) == ("dpo", "bare")
    assert early["columns"] == COLUMNS | {"prompt": "Question: {question}\n\nAnswer: "}


def test_other_data_and_another_model_replace_the_files(resolve):
    flags = {"data": "own.json", "model": "own"}
    assert resolve(WITH_REFERENCE, **flags) == MEANT | flags | {"columns": None}


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ("loss.label_smoothing=0.1", "loss.label_smoothing is 0.1"),
        ("loss.loss_type=hinge", "loss.loss_type is hinge"),
        ("ref_checkpointer.checkpoint_dir=bases/other", "the model that training starts from"),
        ("checkpointer.checkpoint_dir=bases/other", "ref_checkpointer.checkpoint_dir is bases/harbour/"),
        ("ref_checkpointer.checkpoint_files=[tuned.pt]", "ref_checkpointer.checkpoint_files is tuned.pt"),
        ("ref_checkpointer.adapter_checkpoint=old.pt", "ref_checkpointer.adapter_checkpoint is old.pt"),
        (f"dataset={DATA}.hh_rlhf_helpful_dataset dataset.new_system_prompt=Hush", "own system prompt"),
    ],
)
def test_what_is_refused(resolve, edits, message):
    with pytest.raises(InputError, match=message):
        resolve(WITH_REFERENCE, *edits.split())
