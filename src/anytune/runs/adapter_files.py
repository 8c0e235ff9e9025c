"""Reads and writes adapters in PEFT's format, and checks that one fits its base model."""

import json
import pickle
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from anytune.errors import InputError, first_line
from anytune.internals import commit_hash
from anytune.model_types import CausalLM
from anytune.models.adapters.full_weights import FullWeights, text_parameters
from anytune.models.adapters.lora import Lora, LoraWeights, attached_dropout, attached_lora, check_fit
from anytune.models.adapters.targets import by_model_names, model_name_for, with_model_names
from anytune.models.linears import find_linears, quantization_of, tower_linears
from anytune.models.loading.folders import holds_model, refuse_mlx_adapter
from anytune.models.towers import in_absent_tower, in_vision_tower
from anytune.models.vocabulary import base_vocabulary_size, embedding_and_head, is_tied
from anytune.notices import abridged, notify
from anytune.recipe.values import parse_rope_scaling
from anytune.runs import atomic
from anytune.runs.checkpoints import CHECKSUMS_FILE, Checkpoints, checksums_in
from anytune.runs.peft_format import check_values, disagreement, from_peft, on_parameters, to_peft, unsupported_options
from anytune.runs.record import ADAPTER_FILES, RECORD_FILE, check_format, read_record, result_files_in, result_files_of
from anytune.runs.tensor_files import write_tensors

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES

# anytune's own keys go in the metadata of the weights' file, since PEFT warns of unknown fields in the config.
_QUANTIZE_KEY, _ROPE_KEY, _FULL_WEIGHTS_KEY = "anytune_quantize", "anytune_rope_scaling", "anytune_whole"
_DROPOUT_KEY = "anytune_dropout"
# What a wrong value in the config raises, and what a file that cannot be read does.
_BAD_VALUES = (ValueError, TypeError, KeyError, AttributeError, RuntimeError, re.error)
_BAD_FILES = (OSError, EOFError, pickle.UnpicklingError, safetensors.SafetensorError)


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter as its files describe it. One that was read must be `fitted_to` its base before use."""

    lora: Lora
    base_model: str | None
    revision: str | None
    # How the base was quantised in training, if anytune wrote the adapter.
    quantize: str | None
    dropout: float
    rope_scaling: dict[str, Any] | None = None
    # Copies of the base's embedding and head, which PEFT saves when either is adapted or resized.
    base_weights: dict[str, Tensor] = field(default_factory=dict)
    # The config's entries. PEFT ignores those that match no module.
    modules_to_save: tuple[str, ...] = ()
    # Kept until `fitted_to` has found which of the matrices are for `target_parameters`.
    peft_config: dict[str, Any] | None = None

    def changes_tower(self, model: CausalLM) -> bool:
        """Whether the adapter has trained anything in the model's vision tower, which it then needs loaded."""
        names = [*(name for name, x in self.lora.modules.items() if x.b.any()), *self.lora.full.values]
        return any(in_vision_tower(model, model_name_for(model, name)) for name in names)

    def fitted_to(self, model: CausalLM, origin: str) -> "StoredAdapter":
        """The adapter under the model's own names, with its ties and vocabulary settled. Refuses a misfit.

        `origin` names the adapter in messages.
        """
        lora = self.lora if self.peft_config is None else on_parameters(model, self.lora, self.peft_config)
        lora, base_weights = with_model_names(model, lora), by_model_names(model, self.base_weights)
        return replace(self, lora=lora, base_weights=base_weights, peft_config=None)._with_tables_of(model, origin)

    def _with_tables_of(self, model: CausalLM, origin: str) -> "StoredAdapter":
        """Sorts the stored embedding and head into resized ones, fully trained ones and copies of the base's."""
        tables, size, full = list(embedding_and_head(model)), base_vocabulary_size(model), self.lora.full
        if others := [name for name in self.base_weights if name.rpartition(".")[0] not in tables]:
            raise InputError(f"Adapter '{origin}' holds '{others[0]}', which its config does not account for.")
        resized = {name: x for name, x in self.base_weights.items() if len(x) != size}
        copies = {name: x for name, x in self.base_weights.items() if name not in resized}
        if full.keeps_tie and is_tied(model) and f"{tables[0]}.weight" in full.values:
            head = f"{tables[1]}.weight"
            resized.pop(head, None)
            copies.pop(head, None)
            full = replace(full, values={name: x for name, x in full.values.items() if name != head})
        elif full.keeps_tie:
            if is_tied(model) and self.lora.modules.keys() >= set(tables):
                notify(
                    f"'{origin}' has one adapter for the embedding and the head. Here each gets a copy, which computes "
                    "the same until further training lets the copies differ."
                )
            full = replace(full, keeps_tie=False)
        stored_size = max((len(x) for name, x in full.values.items() if name.rpartition(".")[0] in tables), default=0)
        tokens = replace(self.lora.tokens, resized=self.lora.tokens.resized | resized, size=stored_size)
        lora = replace(self.lora, modules=self._without_untrained_towers(model, origin), tokens=tokens, full=full)
        check_fit(model, lora, origin)
        # The model may hold an earlier adapter's tensors.
        known = full.by_every_name(model).keys() | replace(attached_lora(model), full=FullWeights()).trained_tensors()
        for name in text_parameters(model):
            if name not in known and any(f".{entry}." in f".{name}" for entry in self.modules_to_save):
                raise InputError(f"Adapter '{origin}' is damaged: it lacks '{name}', which its modules_to_save names.")
        return replace(self, lora=lora, base_weights=copies)

    def _without_untrained_towers(self, model: CausalLM, origin: str) -> dict[str, LoraWeights]:
        """Drops adapters on a tower that is left out, which PEFT's `q_proj` matches too. Text leaves B at zero."""
        modules, text = self.lora.modules, {name.rpartition(".")[0] for name in text_parameters(model)}
        beside = find_linears(model).keys() - text - tower_linears(model).keys()
        untrained = {
            name for name, x in modules.items() if (name in beside or in_absent_tower(model, name)) and not x.b.any()
        }
        if not untrained or untrained == modules.keys():
            return modules
        notify(
            f"'{origin}' has untrained adapters outside the text model, as on '{min(untrained)}'. "
            "They are left out, which changes nothing since their B matrices are zero."
        )
        return {name: weights for name, weights in modules.items() if name not in untrained}

    def note_if_base_differs(self, quantize: str, origin: str) -> None:
        if self.quantize not in (None, quantize):
            notify(f"'{origin}' was trained with quantize '{self.quantize}', and this base has '{quantize}'.")

    def note_if_rope_differs(self, scaling: dict[str, Any] | None, origin: str) -> None:
        if self.rope_scaling not in (None, scaling):
            here = json.dumps(scaling) if scaling else "none"
            notify(
                f"'{origin}' was trained with rope_scaling {json.dumps(self.rope_scaling)}, and this base has {here}."
            )

    def check_base(self, model: CausalLM, origin: str) -> None:
        """Refuses a model whose embedding or head is not the copy that PEFT saved with the adapter."""
        for name, stored in (self.base_weights | self.lora.tokens.resized).items():
            rows = min(base_vocabulary_size(model), len(stored))
            stored, own = stored[:rows], model.get_parameter(name)[:rows]
            if stored.shape != own.shape or not torch.allclose(stored.to(own), own, rtol=2**-7, atol=1e-6):
                raise InputError(
                    f"Adapter '{origin}' carries its own '{name}', which is not this model's. "
                    "Use the model that the adapter was trained on."
                )


def write_adapter(folder: Path, model: CausalLM, lora: Lora) -> None:
    """Saves `lora`, with the base, quantisation and dropout of the model that it is attached to."""
    adapter = StoredAdapter(
        lora,
        base_model=model.name_or_path or None,
        revision=commit_hash(model.config),
        quantize=quantization_of(model),
        dropout=attached_dropout(model),
        rope_scaling=getattr(model, "added_rope_scaling", None),
    )
    write_stored_adapter(folder, model, adapter)


def write_stored_adapter(folder: Path, model: CausalLM, adapter: StoredAdapter) -> None:
    """Saves the adapter without its `base_weights`. `model` may be a meta model."""
    own, tensors = to_peft(model, adapter.lora)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base_model,
        "revision": adapter.revision,
        # PEFT refuses dropout together with target_parameters, so the metadata keeps it then.
        "lora_dropout": 0.0 if adapter.lora.adapts_parameters else adapter.dropout,
        **own,
        "inference_mode": True,
    }
    unlisted = [name for name in adapter.lora.full.values if not adapter.lora.full.holds(name)]
    metadata = {
        _QUANTIZE_KEY: adapter.quantize,
        _ROPE_KEY: adapter.rope_scaling and json.dumps(adapter.rope_scaling),
        _FULL_WEIGHTS_KEY: " ".join(unlisted),
        _DROPOUT_KEY: str(adapter.dropout) if config["lora_dropout"] != adapter.dropout else None,
    }
    # The config comes last, so a folder with the config has a complete adapter.
    write_tensors(folder / WEIGHTS_FILE, tensors, {key: text for key, text in metadata.items() if text})
    atomic.write_json(folder / CONFIG_FILE, config)


def find_adapter(folder: Path) -> StoredAdapter | None:
    """The adapter of a run or an adapter folder; None for anything else, such as a model or a full fine-tune."""
    if not (record := read_record(folder)):
        return read_adapter(folder) if (folder / CONFIG_FILE).is_file() else None
    check_format(folder, record)
    summary = record["summary"] if isinstance(record.get("summary"), dict) else {}
    status, files = summary.get("status", "still going, or was killed"), result_files_of(record)
    result = "adapter" if files == ADAPTER_FILES else "model"
    if status != "finished" and not (folder / files[0]).is_file():
        intact = (x.path for x in Checkpoints(folder).newest_first() if not x.damage())
        saved = f" Or give its checkpoint, '{newest}'." if (newest := next(intact, None)) else ""
        raise InputError(f"Run '{folder}' has no {result} ({status}). 'anytune train --resume' continues it.{saved}")
    if status != "finished":
        notify(f"run '{folder}' did not finish ({status}). This is the {result} that it saved last.")
    return read_adapter(folder) if files == ADAPTER_FILES or (folder / CONFIG_FILE).is_file() else None


def base_of(folder: Path, adapter: StoredAdapter) -> tuple[str | None, str | None]:
    """The model and revision that a folder's adapter goes on: the weights beside it, or else the base that it names."""
    return (str(folder.resolve()), None) if holds_model(folder) else (adapter.base_model, adapter.revision)


def read_adapter(folder: Path) -> StoredAdapter:
    """Reads and validates the adapter in a folder. The result must be `fitted_to` its base before use."""
    refuse_mlx_adapter(folder.parent if folder.is_file() else folder)
    if folder.is_file():
        raise InputError(f"'{folder}' is a file, and an adapter is a folder with its {CONFIG_FILE}. Give that folder.")
    if not (folder / CONFIG_FILE).is_file():
        advice = "It holds a model, so give it as the model" if (folder / "config.json").is_file() else ""
        raise InputError(
            f"'{folder}' has no {CONFIG_FILE}. {advice or 'Give the folder of a finished run or a PEFT adapter'}."
        )
    try:
        check_weights(folder)
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        if found := unsupported_options(config):
            raise InputError(
                f"Adapter '{folder}' uses {abridged(', '.join(found), 200)}, which anytune does not load. Merge it "
                "with the PEFT that wrote it (merge_and_unload), and give the result as the model. Or remove a field "
                f"that has no effect from its {CONFIG_FILE}."
            )
        check_values(config)
        tensors, metadata = _read_tensors(folder)
        lora, rest = from_peft(config, tensors, metadata.get(_FULL_WEIGHTS_KEY, "").split())
        if unknown := [name for name in rest if ".lora_" in name or not name.endswith((".weight", ".bias"))]:
            raise InputError(f"Adapter '{folder}' holds '{unknown[0]}', which its config does not account for.")
        if not lora.modules:
            raise InputError(f"Adapter '{folder}' holds no LoRA matrices.")
        if cause := disagreement(config, lora):
            raise InputError(
                f"The config of adapter '{folder}' does not match its weights: {cause}. Put the {CONFIG_FILE} that "
                "was saved with them beside them, or correct this one."
            )
        return StoredAdapter(
            lora,
            base_model=config.get("base_model_name_or_path") or None,
            revision=config.get("revision"),
            quantize=metadata.get(_QUANTIZE_KEY),
            rope_scaling=parse_rope_scaling(metadata[_ROPE_KEY]) if _ROPE_KEY in metadata else None,
            dropout=float(config.get("lora_dropout") or metadata.get(_DROPOUT_KEY, 0)),
            base_weights=rest,
            modules_to_save=tuple(config.get("modules_to_save") or ()),
            peft_config=config,
        )
    except _BAD_VALUES + _BAD_FILES as error:
        raise InputError(f"Adapter '{folder}' is damaged: {type(error).__name__}: {first_line(error)}.") from error


def _read_tensors(folder: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
        return torch.load(folder / "adapter_model.bin", map_location="cpu", weights_only=True), {}
    # Read, not mapped: Windows cannot replace a mapped file.
    with safetensors.safe_open(folder / WEIGHTS_FILE, framework="pt", backend="pread") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def check_weights(folder: Path) -> None:
    """Refuses weights that do not match the checksum of their run or checkpoint, since a damaged file may parse.

    The config is not checked: users edit it when a base moves.
    """
    is_checkpoint, recorded = (folder / CHECKSUMS_FILE).is_file(), (read_record(folder) or {}).get("checksums")
    known = (folder / CHECKSUMS_FILE).read_text("ascii", "replace") if is_checkpoint else str(recorded or "")
    weights = result_files_in(folder)[1]
    if weights not in known or checksums_in(folder, [weights]).decode("ascii").strip() in known:
        return
    if is_checkpoint:
        raise InputError(f"Checkpoint '{folder}' is damaged: {weights} does not match its checksum. Use another.")
    raise InputError(
        f"'{folder / weights}' is not as the run wrote it. If it is damaged, 'anytune train --resume' restores it. "
        f'If you changed it on purpose, remove "checksums" from {RECORD_FILE}.'
    )
