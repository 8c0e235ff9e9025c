"""Adapters on disk, in PEFT's format."""

import json
import pickle
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from anytune.errors import InputError, first_line
from anytune.models.linears import is_transposed, quantization_of
from anytune.models.lora import ROWS_PARAMETER, Lora, LoraWeights, matches
from anytune.models.token_rows import Rows, TokenRows, rows_by_table
from anytune.models.vocabulary import base_vocabulary_size
from anytune.notices import notify
from anytune.runs import atomic
from anytune.runs.checkpoints import Checkpoints
from anytune.runs.provenance import check_weights, is_stray_checkpoint
from anytune.runs.record import ADAPTER_FILES, check_format, read_record
from anytune.runs.tensor_files import write_tensors

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES
# Weights that changed beside the adapter. Only the library writes and reads them.
OTHER_WEIGHTS_FILE = "other_trained_weights.safetensors"

_PREFIX = "base_model.model."
_QUANTIZE_KEY = "anytune_quantize"
# PEFT options that make an adapter more than W + scale * B A and rows for single tokens.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save"),
    *("target_parameters", "layer_replication", "alora_invocation_tokens", "arrow_config"),
)
# Other initialisations, such as PiSSA and LoftQ, also rewrite the base's weights.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class StoredAdapter:
    lora: Lora
    base_model: str | None
    revision: str | None
    # How the base was quantised in training, if anytune wrote the adapter.
    quantize: str | None
    dropout: float
    # PEFT stores the base's weight beside an adapter on the head.
    base_weights: dict[str, Tensor]

    def tell_if_base_differs(self, quantize: str, origin: str) -> None:
        if self.quantize not in (None, quantize):
            notify(f"'{origin}' was trained with quantize '{self.quantize}', and this base has '{quantize}'.")

    def check_base(self, model: Any, origin: str) -> None:
        resized, size = self.lora.tokens.resized, base_vocabulary_size(model)
        for name, stored in (self.base_weights | resized).items():
            own = model.get_parameter(name)
            if name in resized:
                stored, own = stored[:size], own[:size]
            if stored.shape != own.shape or not torch.allclose(stored.to(own), own, rtol=2**-7, atol=1e-6):
                raise InputError(
                    f"Adapter '{origin}' carries its own '{name}', which is not this model's. "
                    "Use the model that the adapter was trained on."
                )


def usual_rank_and_alpha(lora: Lora) -> tuple[int, float]:
    return Counter((len(weights.a), weights.alpha) for weights in lora.modules.values()).most_common(1)[0][0]


def short_targets(model: Any, lora: Lora) -> list[str]:
    """Names such as `q_proj` where they select just the adapted modules, and whole names elsewhere."""
    others = [name for name, _ in model.named_modules() if name not in lora.modules]
    lasts = {name.rpartition(".")[2] for name in lora.modules}
    exact = {last for last in lasts if not any(matches(other, last) for other in others)}
    return sorted(exact | {name for name in lora.modules if name.rpartition(".")[2] not in exact})


def write_adapter(folder: Path, model: Any, lora: Lora) -> None:
    """`lora` is on the model."""
    base = model.name_or_path or None, getattr(model.config, "_commit_hash", None), quantization_of(model)
    dropout = model.get_submodule(next(iter(lora.modules))).lora_dropout
    write_stored(folder, model, StoredAdapter(lora, *base, dropout, {}))


def write_stored(folder: Path, model: Any, adapter: StoredAdapter) -> None:
    """`model` may be a skeleton. The base's own weights are left out."""
    lora = adapter.lora
    rank, alpha = usual_rank_and_alpha(lora)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base_model,
        "revision": adapter.revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": short_targets(model, lora),
        "rank_pattern": {name: len(x.a) for name, x in lora.modules.items() if len(x.a) != rank},
        "alpha_pattern": {name: x.alpha for name, x in lora.modules.items() if x.alpha != alpha},
        "use_rslora": lora.rslora,
        "bias": "none",
        "fan_in_fan_out": any(is_transposed(model.get_submodule(name)) for name in lora.modules),
        "inference_mode": True,
    }
    named = replace(lora, tokens=TokenRows()).trained_tensors()
    if lora.tokens.trained:
        config["trainable_token_indices"], of_tokens = _rows_as_pefts(model, lora)
        named |= of_tokens
    tensors = {_PREFIX + name: tensor for name, tensor in named.items()}
    # Not in the config, where PEFT warns of fields that it does not know.
    metadata = {_QUANTIZE_KEY: adapter.quantize} if adapter.quantize else None
    # The config comes last: a folder that has one has a whole adapter.
    write_tensors(folder / WEIGHTS_FILE, tensors, metadata)
    atomic.write_json(folder / CONFIG_FILE, config)


def _rows_as_pefts(model: Any, lora: Lora) -> tuple[dict[str, list[int]], dict[str, Tensor]]:
    """The config's entry, and the tensors. In PEFT, LoRA wraps the rows' layer, which wraps the base's."""

    def inside_lora(name: str) -> str:
        return name + ".base_layer" * (name in lora.modules)

    indices = {inside_lora(name): list(rows.ids) for name, rows in lora.tokens.trained.items()}
    tensors = {f"{inside_lora(name)}.{ROWS_PARAMETER}": rows.values for name, rows in lora.tokens.trained.items()}
    for parameter, whole in lora.tokens.resized.items():
        name, _, kind = parameter.rpartition(".")
        has_rows = name in rows_by_table(model, lora.tokens)
        tensors[f"{inside_lora(name)}{'.token_adapter.base_layer' * has_rows}.{kind}"] = whole
    return indices, tensors


def read_other_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load((folder / OTHER_WEIGHTS_FILE).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"'{folder / OTHER_WEIGHTS_FILE}' cannot be read: {first_line(error)}.") from error


def refuse_other_weights(folder: Path) -> None:
    if (folder / OTHER_WEIGHTS_FILE).exists():
        raise InputError(f"Adapter '{folder}' needs its {OTHER_WEIGHTS_FILE}, which only anytune.load reads.")


def find_adapter(folder: Path) -> StoredAdapter | None:
    """The adapter of a run or an adapter folder; None for anything else, such as a model."""
    if not (record := read_record(folder)):
        return read_adapter(folder) if (folder / CONFIG_FILE).is_file() else None
    check_format(folder, record)
    summary = record["summary"] if isinstance(record.get("summary"), dict) else {}
    status = summary.get("status", "still going, or was killed")
    if status != "finished" and not (folder / CONFIG_FILE).is_file():
        whole = (x.path for x in Checkpoints(folder).newest_first() if not x.damage())
        saved = f" Or give its checkpoint, '{newest}'." if (newest := next(whole, None)) else ""
        raise InputError(f"Run '{folder}' has no adapter ({status}). 'anytune train --resume' goes on with it.{saved}")
    if status != "finished":
        notify(f"run '{folder}' did not finish ({status}). This is the adapter that it saved last.")
    return read_adapter(folder)


def read_adapter(folder: Path) -> StoredAdapter:
    if not (folder / CONFIG_FILE).is_file():
        raise InputError(f"'{folder}' has no {CONFIG_FILE}. Give the folder of a finished run or a PEFT adapter.")
    if is_stray_checkpoint(folder):
        notify(f"checkpoint '{folder}' is not in its run, so the trained template and system prompt are not known.")
    try:
        check_weights(folder)
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        _check_supported(folder, config)
        return _assemble(folder, config, *_read_tensors(folder))
    except (
        *(OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError, EOFError),
        *(re.error, pickle.UnpicklingError, safetensors.SafetensorError),
    ) as error:
        raise InputError(f"Adapter '{folder}' is damaged: {type(error).__name__}: {first_line(error)}.") from error


def _check_supported(folder: Path, config: dict[str, Any]) -> None:
    found = [key for key in _UNSUPPORTED if config.get(key)]
    plain = {"peft_type": ("LORA",), "bias": ("none", None), "init_lora_weights": _PLAIN_INITS}
    found += [f"{key}={config.get(key)}" for key, allowed in plain.items() if config.get(key) not in allowed]
    if found:
        raise InputError(f"Adapter '{folder}' uses {', '.join(found)}. anytune loads only plain LoRA adapters.")


def _read_tensors(folder: Path) -> tuple[dict[str, Tensor], str | None]:
    if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
        return torch.load(folder / "adapter_model.bin", map_location="cpu", weights_only=True), None
    # Read, not mapped: Windows cannot replace a mapped file.
    with safetensors.safe_open(folder / WEIGHTS_FILE, framework="pt", backend="pread") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, (file.metadata() or {}).get(_QUANTIZE_KEY)


def _assemble(folder: Path, config: dict[str, Any], stored: dict[str, Tensor], quantize: str | None) -> StoredAdapter:
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items()}
    indices = config.get("trainable_token_indices")
    lora = Lora(rslora=bool(config.get("use_rslora")), tokens=_take_rows(indices, tensors) if indices else TokenRows())
    for name in [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]:
        a, b = tensors.pop(f"{name}.lora_A.weight"), tensors.pop(f"{name}.lora_B.weight")
        if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or not (a.isfinite().all() and b.isfinite().all()):
            raise ValueError(f"the matrices of '{name}' are misshapen or not finite")
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name)]
        lora.modules[name] = LoraWeights(a, b, float(alphas[0] if alphas else config["lora_alpha"]))
    base_keys = [key for key in tensors if key.partition(".base_layer.")[0] in lora.modules]
    base_weights = {key.replace(".base_layer.", "."): tensors.pop(key) for key in base_keys}
    if tensors or not lora.modules:
        held = f"'{next(iter(tensors))}'" if tensors else "no LoRA matrices"
        raise InputError(f"Adapter '{folder}' holds {held}. anytune loads only LoRA on linear layers.")
    base = config.get("base_model_name_or_path") or None, config.get("revision"), quantize
    return StoredAdapter(lora, *base, float(config.get("lora_dropout") or 0), base_weights)


def _take_rows(indices: list[int] | dict[str, list[int]], tensors: dict[str, Tensor]) -> TokenRows:
    """Remove from `tensors` the rows of single tokens, and the whole tables that PEFT stores beside them."""
    tokens = TokenRows()
    stored = {
        key.removesuffix(f".{ROWS_PARAMETER}"): tensors.pop(key)
        for key in list(tensors)
        if key.endswith(ROWS_PARAMETER)
    }
    if isinstance(indices, list):
        # A list is for the embedding, and for a tied head if its copy is stored too.
        indices = dict.fromkeys(stored or ["the embedding"], indices)
    names = {target: next((name for name in stored if name.endswith(target)), None) for target in indices}
    for target, ids in indices.items():
        if (name := names[target]) is None and any(found and indices[other] == ids for other, found in names.items()):
            continue  # A tied head's rows are stored as the embedding's.
        if name is None or not ids or len(set(ids)) < len(ids) or any(type(x) is not int or x < 0 for x in ids):
            raise ValueError(f"its trainable_token_indices for '{target}' are not distinct ids with stored rows")
        if (values := stored[name]).ndim != 2 or len(values) != len(ids) or not values.isfinite().all():
            raise ValueError(f"the token rows of '{name}' are misshapen or not finite")
        tokens.trained[name.removesuffix(".base_layer")] = Rows(tuple(ids), values)
    for key in [key for key in tensors if key.endswith((".weight", ".bias")) and ".lora_" not in key]:
        tokens.resized[re.sub(r"\.(token_adapter|base_layer)\b", "", key)] = tensors.pop(key)
    return tokens
