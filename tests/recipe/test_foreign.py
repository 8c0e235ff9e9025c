"""What holds for any other trainer's file."""

import copy
import random

import pytest
import yaml

from anytune import InputError
from anytune.recipe.foreign import translate
from tests.recipe import test_axolotl, test_axolotl_preferences, test_torchtune, test_torchtune_preferences
from tests.recipe.theirs import AXOLOTL, AXOLOTL_DPO, EARLY_TORCHTUNE, TORCHTUNE, TORCHTUNE_DPO

FILES = {"torchtune": TORCHTUNE, "early torchtune": EARLY_TORCHTUNE, "Axolotl": AXOLOTL}


def places(value, place=()):
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, entry in entries:
        yield (*place, name), entry
        yield from places(entry, (*place, name))


def is_told(place, told):
    """By its own name, or by that of a section which is told as a whole."""
    names = (".".join(map(str, place[:length])) for length in range(1, len(place) + 1))
    return any(f" {name}{after}" in told for name in names for after in (": ", ",", ".\n", " is not set"))


@pytest.mark.parametrize("flags", [{}, {"data": "own.json", "model": "own"}])
def test_no_key_is_passed_over_in_silence(resolve, capsys, flags):
    texts = [*FILES.values(), *(AXOLOTL + lines for lines in test_axolotl.HONOURED)]
    texts += [test_torchtune_preferences.WITH_REFERENCE, *(AXOLOTL_DPO + x for x in test_axolotl_preferences.HONOURED)]
    for text in texts:
        resolve(text, **flags)
        # Our own keys stand before the arrows.
        told = "".join(line.rpartition("<-")[2] for line in capsys.readouterr().err.splitlines(keepends=True))
        leaves = [place for place, value in places(yaml.safe_load(text)) if not isinstance(value, (dict, list))]
        assert [place for place in leaves if not is_told(place, told)] == []


def test_the_account_tells_meanings_defaults_flags_and_differences(resolve, capsys):
    resolve(TORCHTUNE, "dataset.packed=True", lr=0.1, warmup_ratio=0.5)
    lines = [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]
    assert "batch_size: 15 <- batch_size: 3, gradient_accumulation_steps: 5" in lines
    assert "weight_decay: 0.01 <- optimizer.weight_decay is not set" in lines
    assert "lr: 7e-05 (a flag replaces it) <- optimizer.lr: 7e-5" in lines
    assert "warmup_steps: 9 (a flag replaces it) <- lr_scheduler.num_warmup_steps: 9" in lines
    assert any("only speed" in line and "compile" in line and "dataset.packed" in line for line in lines)
    assert any(line.startswith("Note: unlike in torchtune") and "packs" in line for line in lines)


def test_a_files_text_cannot_drive_the_terminal(resolve, capsys):
    resolve(AXOLOTL + 'output_dir: "\\e[2J"\n"wandb_\\e[1m": 1')
    assert "\x1b" not in capsys.readouterr().err


def checked(trainer, document, edits):
    translation = translate(trainer, document, edits, {})
    translation.raise_refusals()
    return translation


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["torchtune", "Axolotl"])
def test_any_value_anywhere_is_read_or_refused(trainer):
    draw = random.Random(0)
    odd = [None, True, -1, 0.5, 1e400, "", "x", "${x", [], [None], [[1]], [{}], {}, {"x": 1}, {"user": 1}]
    if trainer == "torchtune":
        cases = [(yaml.safe_load(TORCHTUNE), test_torchtune.edits_of(x)) for x in test_torchtune.HONOURED]
        cases += [(yaml.safe_load(TORCHTUNE_DPO), x.split()) for x in test_torchtune_preferences.HONOURED]
    else:
        cases = [(yaml.safe_load(AXOLOTL + x), []) for x in test_axolotl.HONOURED]
        cases += [(yaml.safe_load(AXOLOTL_DPO + x), []) for x in test_axolotl_preferences.HONOURED]
    outcomes = set()
    for document, edits in cases:
        document = checked(trainer, document, edits).document
        for _ in range(8):
            holder = changed = copy.deepcopy(document)
            *path, last = draw.choice([place for place, _ in places(document)])
            for name in path:
                holder = holder[name]
            holder[last] = copy.deepcopy(draw.choice(odd))
            try:
                outcomes.add(type(checked(trainer, changed, [])))
            except InputError:
                outcomes.add(InputError)
    assert len(outcomes) == 2


@pytest.mark.parametrize(
    ("lines", "edits", "key", "value"),
    [
        ("size: 5", ["model.lora_rank=${size}"], "rank", 5),
        ("", ["model.lora_alpha=${.lora_rank}"], "alpha", 12),
        ("", ["model.lora_alpha=${..epochs}", "epochs=6"], "alpha", 6),
        ("", ["output_dir=r${model.lora_rank}-${model.lora_attn_modules[1]}"], "out", "r12-output_proj"),
        (r"a: \${x}", ["output_dir=r-${a}"], "out", "r-${x}"),
        ("a: ${b}\nb:\n  c: \\${x}", ["output_dir=${a.c}"], "out", "${x}"),
        ("a: 5", [r"output_dir=C:\\${a}\\\${a}"], "out", r"C:\5\${a}"),
        ("pick: b\nouts: {b: bay}", ["output_dir=${outs.${pick}}"], "out", "bay"),
        ("", ["output_dir=${oc.env:HARBOUR}/${oc.env:NO_HARBOUR,'quay'}"], "out", "dock/quay"),
        ("", ["output_dir=lr=1"], "out", "lr=1"),
        ("", ["output_dir=2024-05-01"], "out", "2024-05-01"),
        ("", ["model={lora_alpha: 5}"], "rank", 12),
        ("", ["model.lora_attn_modules[0]=q_proj"], "targets", ("q_proj", "o_proj")),
        ("a: &size {lora_alpha: 7}\nb: *size", ["~a", "model.lora_alpha=${b.lora_alpha}"], "alpha", 7),
    ],
)
def test_edits_and_references(resolve, monkeypatch, lines, edits, key, value):
    monkeypatch.setenv("HARBOUR", "dock")
    assert resolve(TORCHTUNE + lines, *edits)[key] == value


def test_anchors_and_merges_share_no_edit(resolve):
    text = AXOLOTL + "datasets:\n- &one {path: a.json, type: alpaca}\n- {<<: *one, path: b.json}\n- *one"
    assert resolve(text, "datasets.2.path=c.json")["data"] == ("a.json", "b.json", "c.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(resolve, encoding):
    assert resolve(TORCHTUNE.replace("\n", "\r\n").encode(encoding)) == resolve(TORCHTUNE)


def doubling(twice):
    return "a0: &a0 xx\n" + "".join(f"a{n + 1}: &a{n + 1} {twice.replace('N', str(n))}\n" for n in range(40))


@pytest.mark.parametrize(
    ("lines", "edits", "message"),
    [
        ("", ["epochs"], "should be KEY=VALUE or ~KEY"),
        ("", ["~epoch"], "does not have. Did you mean 'epochs'"),
        ("", ["epochs.first=1"], "has no keys"),
        ("", ["model.lora_attn_modules.2=k_proj"], "no place in a list of 2"),
        ("", ["epochs=[1"], "not valid YAML"),
        ("", ["epochs=${epoch}"], "no such key. Did you mean 'epochs'"),
        ("", ["epochs=${seed}", "seed=${epochs}"], "refers back to itself"),
        ("", ["output_dir=${oc.env:NO_HARBOUR}"], "NO_HARBOUR, which is not set"),
        ("", ["epochs=${eval:1+1}"], "the only resolver"),
        ("", ["output_dir=a${b"], "not closed"),
        ("x: !!python/object/apply:os.getcwd []", [], "not valid YAML"),
        ("x: &x [*x]", [], "Recipe '"),
        (doubling("[*aN, *aN]"), [], "more than 20,000 values"),
        (doubling("'${aN}${aN}'"), [], "grows without bound"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_mistakes(resolve, lines, edits, message):
    with pytest.raises(InputError, match=message):
        resolve(TORCHTUNE + lines, *edits)


def test_our_own_recipe_takes_flags_and_no_edits(resolve):
    with pytest.raises(InputError, match="Pass --max-length 8"):
        resolve("rank: 4", "max_length=8")
