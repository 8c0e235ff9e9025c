"""The commands. Each imports torch only after it has checked its arguments."""

import functools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import anytune
from anytune.cli.export import export
from anytune.cli.flags import AnytuneCommand, recipe_flags
from anytune.distributed.environment import find_launch
from anytune.errors import InputError
from anytune.inference.sampling import sampler_for
from anytune.notices import count, notify, printable, say
from anytune.recipe.files import builtin_purposes, make_recipe, plain_values, require, require_to_start, to_yaml
from anytune.recipe.schema import Recipe
from anytune.runs.record import REPORT_FILE
from anytune.runs.saved_recipe import recipe_for

# Rich's tables cut off long flags and examples in a narrow terminal, so help is plain text.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
command = functools.partial(app.command, cls=AnytuneCommand)

_TEMPLATE_KEYS = ("system", "chat_template", "template_args")
_DATA_KEYS = (
    *("split", "subset", "encoding", "max_rows", "columns", "skip_bad_rows", *_TEMPLATE_KEYS, "eos_token", "train_on"),
    *("max_length", "long_rows", "long_text", "blank_answers", "alpaca_preamble", "classify"),
)
_HARDWARE_KEYS = ("precision", "device", "kernels")
_LOADING_KEYS = ("model", "revision", "quantize", "trust_remote_code", *_HARDWARE_KEYS)
_MAX_NEW_TOKENS = 256

RunOrModel = Annotated[
    str, typer.Argument(metavar="RUN_OR_MODEL", help="A run, a PEFT adapter or a model, in a folder or on the Hub.")
]
MaxNewTokens = Annotated[
    int | None, typer.Option(min=1, metavar="N", help=f"The most tokens in an answer. Default: {_MAX_NEW_TOKENS}.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RecipeFile = Annotated[
    str | None,
    typer.Argument(
        metavar="RECIPE", help="A built-in recipe, or a YAML file of anytune, torchtune or Axolotl. Flags override it."
    ),
]
Edits = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Changes to a torchtune or Axolotl file, such as model.lora_rank=16."),
]
Profile = Annotated[
    str | None, typer.Option("--as", metavar="DEVICE", help="Assume a named device, such as t4 or mi300x.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"anytune {anytune.__version__}")
        raise typer.Exit


@app.callback()
def _anytune(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fast LoRA and QLoRA fine-tuning of language models, on any hardware."""


@command()
@recipe_flags("out", "overwrite", *_HARDWARE_KEYS)
def demo(overrides: dict[str, Any]) -> None:
    """Teach a small model to talk like a pirate, and show its answers before and after."""
    from anytune.cli.chat import run_demo

    run_demo(overrides)


@command()
@recipe_flags(*Recipe.model_fields)
def train(overrides: dict[str, Any], recipe: RecipeFile = None, edits: Edits = None) -> None:
    """Fine-tune a model, and save an adapter that PEFT loads."""
    run = anytune.train(recipe, *edits or (), **overrides)
    if (launch := find_launch()) and launch.rank:
        return
    if (page := run.path / REPORT_FILE).exists():
        say(f"The report is {page}")
    held_out = "" if run.eval_loss is None else f", held-out loss {run.eval_loss:.4f}"
    result = "adapter" if (run.path / "adapter_config.json").exists() else "model"
    print(
        printable(f"Trained {count(run.steps, 'step')}: loss {run.loss:.4f}{held_out}. The {result} is in {run.path}")
    )


def _check_one_device(profile: str | None, overrides: dict[str, Any]) -> None:
    if profile is not None and "device" in overrides:
        raise InputError("--as and --device both name a device. Keep one.")


@command()
@recipe_flags(*Recipe.model_fields)
def plan(
    overrides: dict[str, Any],
    recipe: RecipeFile = None,
    edits: Edits = None,
    profile: Profile = None,
    as_json: AsJson = False,
) -> None:
    """Show what train would do and predict its peak memory, loading no weights."""
    checked = recipe_for(recipe, overrides, edits or ())
    needed = ["data"] if checked.eval_data or checked.eval_split else []
    require_to_start(checked, *needed)
    _check_one_device(profile, overrides)
    from anytune.cli.plan import show_plan

    show_plan(checked, profile, as_json)


@command("recipe")
@recipe_flags(*Recipe.model_fields)
def show_recipe(
    overrides: dict[str, Any], recipe: RecipeFile = None, edits: Edits = None, as_json: AsJson = False
) -> None:
    """List the built-in recipes, or print a recipe with every key resolved."""
    if recipe is None and not overrides:
        purposes = builtin_purposes()
        print(json.dumps(purposes) if as_json else "\n".join(f"{name:<10} {text}" for name, text in purposes.items()))
        return
    checked = recipe_for(recipe, overrides, edits or ())
    print(json.dumps(plain_values(checked)) if as_json else printable(to_yaml(checked)).rstrip("\n"))


@command()
@recipe_flags("model", "revision", "trust_remote_code", "eval_data", "eval_split", "share_system", *_DATA_KEYS)
def data(
    overrides: dict[str, Any],
    files: Annotated[list[str], typer.Argument(help="Files, folders, globs or Hub data sets.", metavar="FILE")],
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows to print.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show which tokens would be trained, how long the rows are, and every row that would be cut or dropped."""
    recipe = make_recipe(None, {**overrides, "data": files})
    require(recipe, "model")
    from anytune.data.splits import encoder_for, read_splits, refuse_all_unusable
    from anytune.models.loading.source import quiet_transformers
    from anytune.training.start import find_start

    with quiet_transformers():
        start = find_start(recipe)
        encoder = encoder_for(start.recipe, start.tokenizer())
        splits, audit = read_splits(start.recipe, start.source, encoder, False, start.offered_columns)
    audit.report(in_full=True)
    if as_json:
        for example in splits.training:
            print(json.dumps({"input_ids": example.input_ids, "labels": example.labels}))
    else:
        audit.print_in_full(show)
    # This comes last, so that the rows which cause the refusal have been listed.
    refuse_all_unusable(audit.datasets)


@command("eval")
@recipe_flags("data", *_DATA_KEYS, *_LOADING_KEYS)
def evaluate(
    overrides: dict[str, Any],
    run_or_model: RunOrModel,
    generate: Annotated[bool, typer.Option("--generate", help="Also score greedy answers by exact match.")] = False,
    predictions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each row's answer as JSON Lines. Implies --generate.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    as_json: AsJson = False,
) -> None:
    """Measure loss and perplexity, for a run with its own base, quantisation and data settings."""
    require(make_recipe(None, overrides), "data")
    generate = generate or predictions is not None
    if max_new_tokens is not None and not generate:
        notify("--max-new-tokens does nothing without --generate.")
    from anytune.inference.trained_model import TrainedModel
    from anytune.models.loading.source import quiet_transformers

    with quiet_transformers():
        trained = TrainedModel(run_or_model, overrides)
        trained.note_if_template_is_default()
        with trained.using_device():
            result = trained.evaluate(
                generate, max_new_tokens or _MAX_NEW_TOKENS, predictions and predictions.expanduser()
            )
    if as_json:
        print(json.dumps(result))
    else:
        for name, value in result.items():
            print(f"{name:<16} {value:,}" if isinstance(value, int) else f"{name:<16} {value:.4f}")


@command()
@recipe_flags(*_TEMPLATE_KEYS, "alpaca_preamble", *_LOADING_KEYS)
def chat(
    overrides: dict[str, Any],
    run_or_model: RunOrModel,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this prompt and exit.")] = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Annotated[float, typer.Option(metavar="T", help="Sample at this temperature; 0 is greedy.")] = 0.0,
    top_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Sample from the likeliest tokens that add up to this probability."),
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from this many likeliest tokens.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Make sampled answers reproducible.")] = None,
) -> None:
    """Talk to a model until Ctrl-D or Ctrl-C, or answer one --prompt. Answers are greedy by default."""
    sampler = sampler_for(temperature, top_p, top_k, seed)
    from anytune.cli.chat import run_chat

    run_chat(run_or_model, overrides, prompt, max_new_tokens or _MAX_NEW_TOKENS, sampler)


@command()
def report(
    runs: Annotated[
        list[Path], typer.Argument(help="Run folders. Several are compared in the same plots.", metavar="RUN")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The page to write. Default: report.html in the run's folder, or in the current one for several runs.",
        ),
    ] = None,
) -> None:
    """Write an offline HTML page about a run, finished or not, or compare several runs."""
    from anytune.runs.report.page import report_command

    print(printable(str(report_command([run.expanduser() for run in runs], out and out.expanduser()))))


@command()
@recipe_flags("device", "precision")
def doctor(
    overrides: dict[str, Any],
    profile: Profile = None,
    compiles: Annotated[
        bool, typer.Option("--compile", help="Compile every Triton kernel for the device, and check its launch limits.")
    ] = False,
    benchmarks: Annotated[
        bool, typer.Option("--benchmark", help="Check a whole step against plain transformers, and time both.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run every self-test again, and show what this machine will use and why."""
    recipe = make_recipe(None, overrides)
    _check_one_device(profile, overrides)
    from anytune.cli.doctor import run_doctor

    run_doctor(recipe, profile, compiles, benchmarks, as_json)


command()(export)
