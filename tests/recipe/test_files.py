import subprocess
import sys

import pytest

from anytune import InputError
from anytune.recipe.files import make_recipe, to_yaml


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **overrides):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return make_recipe(tmp_path / "recipe.yaml", overrides)

    return read


def test_defaults():
    recipe = make_recipe(None, {})
    assert (recipe.rank, recipe.alpha, recipe.dropout, recipe.targets) == (16, 32, 0, "all-linear")
    assert (recipe.batch_size, recipe.epochs, recipe.seed, recipe.shuffle) == (16, 1, 0, True)
    assert (recipe.lr, recipe.schedule, recipe.warmup_ratio) == ("auto", "cosine", 0.03)
    assert (recipe.weight_decay, recipe.max_grad_norm, recipe.train_on) == (0, 1, "assistant")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_that_yaml_would_misread(read, encoding):
    recipe = read("lr: 1e-4\r\nout: 2024-05-01\r\nrevision: 0123456\r\nsystem: no\r\ndata: café.jsonl", encoding)
    assert (recipe.lr, recipe.out, recipe.revision, recipe.system) == (1e-4, "2024-05-01", "0123456", "no")
    assert recipe.data == ("café.jsonl",)


def test_an_override_wins_and_replaces_what_it_contradicts(read):
    text = "rank: 8\nmodel: a/b\nrevision: abc\neval_split: 0.1\nwarmup_steps: 5"
    recipe = read(text, rank="4", model="c/d", eval_data="held.jsonl", warmup_ratio=0.5)
    assert (recipe.rank, recipe.revision, recipe.eval_split, recipe.warmup_steps) == (4, None, None, None)


@pytest.mark.parametrize("targets", ["q_proj, v_proj", "[q_proj, v_proj]", "['q_proj,v_proj', q_proj]"])
def test_targets(read, targets):
    assert read(f"targets: {targets}").targets == ("q_proj", "v_proj")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_lenght: 5", "Unknown recipe key 'max_lenght'. Did you mean 'max_length'"),
        ("rank: 1\nrank: 2", "line 2: 'rank' is set twice"),
        ("rank: 0", "rank is 0, but should be greater than or equal to 1"),
        ("rank: true", "should be a number"),
        ("lr: .nan", "finite"),
        ("quantize: int4", "'nf4' or 'int8'"),
        ("eval_every: 5", "nothing to evaluate on"),
        ("eval_split: 0.1\neval_data: a.jsonl", "Keep one"),
        ("- rank", "one 'key: value' on each line"),
        ("rank: [", "not valid YAML"),
        ("rank: !!python/name:os.getcwd ''", "not valid YAML"),
    ],
)
def test_mistakes(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_saved_recipe_reads_back_without_its_permissions(read):
    keys = {"data": ["a", "b"], "system": "é: 'x'\n# y", "targets": "q_proj,lm_head", "lr": 1e-5, "out": "null"}
    saved = to_yaml(make_recipe(None, keys | {"overwrite": True, "trust_remote_code": True}))
    assert read(saved) == make_recipe(None, keys)


def test_a_mistyped_key_is_told_without_importing_torch():
    code = "import sys, anytune\ntry: anytune.train(rnak=1)\nexcept anytune.InputError: print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_built_in_recipe_leaves_the_model_to_init_adapter():
    assert make_recipe("dpo", {"init_adapter": "sft"}).model is None
    assert make_recipe("dpo", {"init_adapter": "sft", "inherit": False}).model == make_recipe("dpo", {}).model


def test_another_objective_sheds_the_files_keys_for_its_loss(tmp_path):
    (file := tmp_path / "recipe.yaml").write_text("objective: simpo\nbeta: 2\nsimpo_gamma: 1\n")
    assert make_recipe(file, {"objective": "sft"}).beta is None and make_recipe(file, {"objective": "dpo"}).beta == 2
