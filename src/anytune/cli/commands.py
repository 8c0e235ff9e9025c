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
from anytune.inference.sampling import MAX_NEW_TOKENS, sampling_for
from anytune.notices import count, notify, printable, say
from anytune.recipe.files import builtin_purposes, make_recipe, plain_values, require, require_to_start, to_yaml
from anytune.recipe.inference_keys import HARDWARE_KEYS, KEYS_OF, READING_KEYS
from anytune.recipe.schema import Recipe
from anytune.runs.record import REPORT_FILE
from anytune.runs.saved_recipe import recipe_for

# Rich's tables cut off long flags and examples in a narrow terminal, so help is plain text.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
command = functools.partial(app.command, cls=AnytuneCommand)

RunOrModel = Annotated[
    str, typer.Argument(metavar="RUN_OR_MODEL", help="A run, a PEFT adapter or a model, in a folder or on the Hub.")
]
MaxNewTokens = Annotated[
    int | None, typer.Option(min=1, metavar="N", help=f"The most tokens in an answer. Default: {MAX_NEW_TOKENS}.")
]
Temperature = Annotated[float, typer.Option(metavar="T", help="Sample at this temperature; 0 is greedy.")]
TopP = Annotated[
    float | None, typer.Option(metavar="P", help="Sample from the likeliest tokens that add up to this probability.")
]
TopK = Annotated[int | None, typer.Option(metavar="K", help="Sample from this many likeliest tokens.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Make sampled answers reproducible.")]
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
@recipe_flags("out", "overwrite", *HARDWARE_KEYS)
def demo(overrides: dict[str, Any]) -> None:
    """Teach a small model to talk like a pirate, and show its answers before and after."""
    from anytune.cli.chat import run_demo

    run_demo(overrides)


@command()
@recipe_flags(*Recipe.model_fields)
def train(
    overrides: dict[str, Any],
    recipe: RecipeFile = None,
    edits: Edits = None,
    continue_from: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="Take a finished run further with its data and settings, by default into RUN-continued."
        ),
    ] = None,
) -> None:
    """Fine-tune a model, and save an adapter that PEFT loads."""
    run = anytune.train(recipe, *edits or (), continue_from=continue_from, **overrides)
    if (launch := find_launch()) and launch.rank:
        return
    if (page := run.path / REPORT_FILE).exists():
        say(f"The report is {page}")
    goal, last, held_out = (
        ("loss", run.loss, run.eval_loss) if run.reward is None else ("reward", run.reward, run.eval_reward)
    )
    figures = f"{goal} {last:.4f}" + ("" if held_out is None else f", held-out {goal} {held_out:.4f}")
    result = "adapter" if (run.path / "adapter_config.json").exists() else "model"
    print(printable(f"Trained {count(run.steps, 'step')}: {figures}. The {result} is in {run.path}"))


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
@recipe_flags(
    *(
        "model",
        "revision",
        "trust_remote_code",
        "eval_data",
        "eval_split",
        "share_system",
        "objective",
        "reward",
        "tools",
    ),
    *READING_KEYS,
)
def data(
    overrides: dict[str, Any],
    files: Annotated[list[str], typer.Argument(help="Files, folders, globs or Hub data sets.", metavar="FILE")],
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows to print.")] = 3,
    as_json: AsJson = False,
) -> None:
    """Show which tokens would be trained, how long the rows are, and every row that would be cut or dropped."""
    recipe = make_recipe(None, {**overrides, "data": files})
    require(recipe, "model")
    from anytune.data.classes import note_classes
    from anytune.data.splits import encoder_for, read_splits, refuse_all_unusable
    from anytune.models.loading.source import quiet_transformers
    from anytune.training.start import find_start

    with quiet_transformers():
        start = find_start(recipe)
        encoder = encoder_for(start.recipe, start.tokenizer(), model=start.source)
        splits, audit = read_splits(start.recipe, start.source, encoder, False, start.offered_columns)
    audit.report(in_full=True)
    note_classes(splits.classes, start.recipe.classify)
    if as_json:
        for line in audit.json_lines():
            print(json.dumps(line))
    else:
        audit.print_in_full(show)
    # This comes last, so that the rows which cause the refusal have been listed.
    refuse_all_unusable(audit.datasets)


@command("eval")
@recipe_flags(*KEYS_OF["evaluate"])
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
    """Measure loss, perplexity and metrics, for a run with its own base, quantisation and data settings."""
    require(make_recipe(None, overrides), "data")
    generate = generate or predictions is not None
    from anytune.inference.assessment import Assessment
    from anytune.inference.trained_model import opened
    from anytune.objectives.judge import judge_of

    predictions = predictions and predictions.expanduser()
    with opened(run_or_model, overrides) as trained:
        assessment, judge = Assessment(trained), judge_of(trained, max_new_tokens)
        if max_new_tokens is not None and not (
            generate or assessment.metric_keys or (judge and "prompts" in judge.reading)
        ):
            notify("--max-new-tokens does nothing without --generate.")
        result = assessment.figures(generate, max_new_tokens, predictions, judge)
    if as_json:
        print(json.dumps(result))
    else:
        for name, value in result.items():
            shown = f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
            print(f"{name:<{max(16, *map(len, result))}} {shown}")


@command()
@recipe_flags(*KEYS_OF["chat"])
def chat(
    overrides: dict[str, Any],
    run_or_model: RunOrModel,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this prompt and exit.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Show this image with the first question. Repeatable.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = 0.0,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
) -> None:
    """Talk to a model until Ctrl-D or Ctrl-C, or answer one --prompt. Answers are greedy by default."""
    sampling = sampling_for(temperature, top_p, top_k, seed)
    from anytune.cli.chat import run_chat

    run_chat(run_or_model, overrides, prompt, image or (), max_new_tokens or MAX_NEW_TOKENS, sampling)


@command()
@recipe_flags(*KEYS_OF["predict"])
def predict(
    overrides: dict[str, Any],
    run_or_model: RunOrModel,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The file to write: .csv, .tsv, .jsonl, .xlsx or .parquet.")
    ],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace --out if it is whole, or was another command's.")
    ] = False,
    json_schema: Annotated[Path | None, typer.Option(metavar="FILE", help="Answer in JSON of this schema.")] = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = 0.0,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
) -> None:
    """Answer every row of a file, and write the rows with their predictions. Run it again after an interruption."""
    require(make_recipe(None, overrides), "data")
    sampling, out = sampling_for(temperature, top_p, top_k, seed), out.expanduser()
    from anytune.inference.prediction import Asking, check_out, predict_to_file
    from anytune.inference.schemas import read_schema
    from anytune.inference.trained_model import opened

    check_out(out, overwrite)
    asking = Asking(max_new_tokens or MAX_NEW_TOKENS, sampling, read_schema(json_schema) if json_schema else None)
    with opened(run_or_model, overrides) as trained:
        rows = predict_to_file(trained, asking, out, overwrite)
    print(printable(f"Wrote {count(rows, 'row')} to {out}"))


@command()
@recipe_flags(*KEYS_OF["chat"])
def serve(
    overrides: dict[str, Any],
    runs_or_models: Annotated[
        list[str], typer.Argument(metavar="RUN_OR_MODEL", help="Runs, adapters or models. Their bases are served too.")
    ],
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="Any address but a loopback one needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="ANYTUNE_API_KEY", help="The key that clients must send.")
    ] = None,
) -> None:
    """Answer OpenAI's clients, and compare runs with their base on a page."""
    make_recipe(None, overrides)
    from anytune.cli.serve import run_serve

    run_serve(runs_or_models, overrides, host, port, api_key)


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
