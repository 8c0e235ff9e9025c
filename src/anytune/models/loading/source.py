"""Finds a model on the Hub or in a folder, and reads everything about it but its weights."""

import copy
import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer
from transformers.utils import is_mistral_common_available
from transformers.utils import logging as transformers_logging

from anytune.errors import InputError, first_line
from anytune.hardware.host import collector_paused
from anytune.models.loading import hub
from anytune.models.loading.folders import (
    has_only_unquantized_weights,
    holds_model,
    is_vocabulary,
    json_values,
    leftover_quantization,
    refuse_adapter_as_model,
)
from anytune.models.loading.hub import hub_file, is_offline, listed_files, newest_file
from anytune.models.loading.model_class import auto_class, why_not_trainable
from anytune.models.loading.original_llama import OriginalLlama, original_shards, read_original_llama
from anytune.models.loading.quantization import PackedFormat, read_format, unsupported_quantization
from anytune.models.towers import leave_out_towers
from anytune.notices import notify_once

# Where older multimodal checkpoints have their chat template, which only a processor reads.
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
# A tokenizer that needs no file has a token for each byte.
_FEWEST_TOKENS = 255
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


@dataclass(frozen=True)
class ModelSource:
    # A Hub id, or the absolute path of a folder or of a file in Meta's format.
    name: str
    # The Hub commit that every file is read from; None for a folder.
    commit: str | None
    config: Any
    trust_remote_code: bool
    meta: OriginalLlama | None = None
    # How the checkpoint is quantised, which `config` no longer says.
    packed_as: PackedFormat | None = None
    # The recipe's, which `config` has and the model's files do not.
    rope_scaling: dict[str, Any] | None = None
    # Its config.json ties a head that the checkpoint holds apart, which `config` no longer does.
    is_falsely_tied: bool = False

    @property
    def quantization(self) -> str | None:
        """The kind that the checkpoint itself is stored in: "nf4", "fp4", "fp8", "mxfp4" or None."""
        return self.packed_as.kind if self.packed_as else None

    def quantize_for(self, asked: str) -> str:
        """The recipe's `quantize` as it applies to this model. A quantised one keeps its own, key or no key."""
        if (own := self.quantization) is None:
            return asked
        if asked not in ("none", own):
            notify_once(f"quantize is '{asked}', but '{self.name}' is already in {own.upper()}, and stays so.")
        return "nf4" if own == "nf4" else "none"

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)

    @property
    def says_tied(self) -> bool:
        """What transformers reads from the model's own config.json."""
        return bool(self.is_falsely_tied or getattr(self.config, "tie_word_embeddings", False))

    @property
    def context_length(self) -> int | None:
        length = getattr(self.text_config, "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def checkpoint_dtype(self) -> torch.dtype:
        # gpt-oss's config names none, and no one quantises a model only to leave the rest in fp32.
        dtype = self.config.dtype or self.text_config.dtype or (self.packed_as and torch.bfloat16)
        return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32

    def file(self, filename: str, trusts_cache: bool = False) -> Path | None:
        """One of the model's files, downloaded if need be; None if the model has no such file. See `hub_file`."""
        if self.commit is None:
            folders = self.meta.folders if self.meta else [Path(self.name)]
            return next((folder / filename for folder in folders if (folder / filename).is_file()), None)
        return hub_file(self.name, self.commit, filename, trusts_cache)

    def read_json(self, filename: str, trusts_cache: bool = False) -> dict[str, Any]:
        """Empty if the model has no such file. Meta's format has the config.json of its transformers twin."""
        if self.meta and filename == "config.json":
            return copy.deepcopy(self.meta.config)
        if (file := self.file(filename, trusts_cache)) is None:
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"'{file}' is damaged: {first_line(error)}. Download the model again.") from error

    def tokenizer(self, folder: Path | None = None) -> Any:
        """The tokenizer saved in `folder` if there is one, and otherwise the model's."""
        is_saved = folder is not None and (folder / "tokenizer_config.json").is_file()
        where, revision = (str(folder), None) if is_saved else (self.name, self.commit)
        # Code of the model's own may read any file.
        commit = None if self.trust_remote_code else revision
        is_cached = commit is not None and hub.is_complete(where, commit)
        is_local = is_cached or (revision is not None and is_offline(where))
        options = {"revision": revision, "trust_remote_code": self.trust_remote_code, "local_files_only": is_local}
        if is_mistral_common_available():
            # vLLM installs it. transformers would then read tekken.json into a tokenizer with no template or offsets.
            options["mistral_format"] = False
        if revision is not None and not is_cached:
            fetch_tokenizer_files(where, revision)
        # Code of the model's own may keep its vocabulary under any name.
        files = listed_files(where, revision) if revision else [file.name for file in Path(where).glob("*")]
        lacks_files = bool(files) and not self.trust_remote_code and not any(map(is_vocabulary, files))
        try:
            with collector_paused():
                if self.meta and not is_saved:
                    return self.meta.tokenizer.build()
                tokenizer = AutoTokenizer.from_pretrained(where, **options)
        except Exception as error:  # transformers and tokenizers raise many kinds for a damaged file.
            if lacks_files:
                raise _no_tokenizer(where) from error
            raise InputError(f"The tokenizer of '{where}' cannot be read: {first_line(error)}.") from error
        # Without the files, transformers builds a tokenizer that has little more than its special tokens.
        if len(tokenizer) - len(tokenizer.added_tokens_decoder) < _FEWEST_TOKENS * lacks_files + 1:
            raise _no_tokenizer(where)
        if not tokenizer.chat_template and self.text_config is not self.config:
            tokenizer.chat_template = self.read_json(PROCESSOR_TEMPLATE_FILE, trusts_cache=True).get("chat_template")
        if is_local:
            # It would otherwise be saved with the tokenizer.
            tokenizer.init_kwargs["local_files_only"] = False
        elif commit is not None:
            hub.note_if_complete(where, commit, tokenizer)
        return tokenizer

    def meta_model(self) -> Any:
        """The model with no weights, for checks that must come before loading. Callers share it, and only read."""
        return self._meta_model

    @functools.cached_property
    def _meta_model(self) -> Any:
        if reason := why_not_trainable(self.config):
            raise untrainable(self.name, self.config, reason)
        return self.build(self.config)

    def build(self, config: Any, **options: Any) -> Any:
        """A new model with no weights and no towers, from this model's config or a changed copy of it."""
        options["trust_remote_code"] = self.trust_remote_code
        code_revision = {"code_revision": self.commit} if self.trust_remote_code and _fetches_code(config) else {}
        try:
            with collector_paused(), torch.device("meta"):
                model = auto_class(config).from_config(copy.deepcopy(config), **options, **code_revision)
        except (ValueError, ImportError, KeyError) as error:
            raise InputError(
                f"Model '{self.name}' ({self.config.model_type}) cannot be built as a causal language model: "
                f"{first_line(error)}."
            ) from error
        leave_out_towers(model)
        return model


def fetch_tokenizer_files(name: str, commit: str) -> None:
    """transformers passes over a file that fails to download, and would go on without a chat template."""
    templates = [file for file in listed_files(name, commit) if file.startswith(hub.TEMPLATE_FOLDER)]
    for filename in (*hub.USUAL_FILES, *templates):
        hub_file(name, commit, filename, trusts_cache=True)


def _no_tokenizer(where: str) -> InputError:
    return InputError(
        f"'{where}' has no tokenizer files, such as tokenizer.json. Save the model's tokenizer in its folder, "
        "with AutoTokenizer.from_pretrained(BASE).save_pretrained(FOLDER)."
    )


def untrainable(name: str, config: Any, reason: str) -> InputError:
    return InputError(
        f"Model '{name}' ({config.model_type}) is not a causal language model that trains on text: {reason}."
    )


def _fetches_code(config: Any) -> bool:
    """Otherwise transformers hands `code_revision` to the model, which refuses it. It fetches a class only once."""
    known = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_fetched = known is not None and not known.__module__.startswith("transformers.")
    return "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}) and not is_fetched


def is_hub_id(name: str) -> bool:
    """False for whatever is, or looks meant to be, a local path."""
    path = Path(name).expanduser()
    return not (path.exists() or path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1)


def find_model(name: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelSource:
    """The bare weights, as an adapter's base is read. `runs/opening.py` finds an adapter that comes with them."""
    folder = Path(name).expanduser()
    if folder.exists() and revision is not None:
        kind = "a folder" if folder.is_dir() else "a file"
        raise InputError(f"revision '{revision}' names a Hub commit, but model '{name}' is {kind}. Leave it out.")
    if folder.exists() and not (folder / "config.json").is_file() and original_shards(folder):
        return _meta_source(folder, trust_remote_code)
    if folder.is_dir():
        name, commit, config_file = str(folder.resolve()), None, _folder_config(folder)
    elif folder.is_file() and folder.suffix.lower() == ".gguf":
        raise unsupported_quantization(name, "gguf")
    elif folder.is_file():
        if folder.name.startswith("adapter"):
            refuse_adapter_as_model(folder.parent)
        raise InputError(f"Model '{name}' is not a folder, but a file. Give the model's folder: '{folder.parent}'.")
    elif not is_hub_id(name):
        raise InputError(f"Model '{name}' is not a folder. Give a model's folder, or a Hub id such as 'owner/name'.")
    else:
        config_file = newest_file(name, revision, "config.json")
        # The Hub's cache names each snapshot's folder by its commit.
        commit = config_file.parent.name
    values = json_values(config_file)
    if commit is None and (key := _quantization_key(values)) and has_only_unquantized_weights(folder):
        raise leftover_quantization(name, key)
    packed_as = read_format(name, values)
    config = _read_config(name, commit, config_file, trust_remote_code)
    for part in (config, config.get_text_config(decoder=True)):
        # transformers would hand the loading to a quantiser of its own.
        vars(part).pop("quantization_config", None)
    return _without_false_tie(ModelSource(name, commit, config, trust_remote_code, packed_as=packed_as))


def _quantization_key(config: dict[str, Any]) -> str | None:
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    return next((key for key in _QUANTIZATION_KEYS for part in parts if part.get(key)), None)


def _without_false_tie(source: ModelSource) -> ModelSource:
    """Mistral 3's wrapper ties by default, even around a decoder that has a head of its own, as Mistral Small's has."""
    outer, inner = (getattr(x, "tie_word_embeddings", None) for x in (source.config, source.text_config))
    if not outer or inner is not False:
        return source
    places = source.read_json("model.safetensors.index.json", trusts_cache=True).get("weight_map")
    keys = places if isinstance(places, dict) else ()
    if not all(any(key.endswith(end) for key in keys) for end in ("lm_head.weight", "embed_tokens.weight")):
        return source
    source.config.tie_word_embeddings = False
    return replace(source, is_falsely_tied=True)


def _meta_source(path: Path, trust_remote_code: bool) -> ModelSource:
    # In the Hub's cache a file is a link to a blob, which has neither its name nor its neighbours.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    meta = read_original_llama(original_shards(path))
    folder = meta.shards[0].parent
    is_folders_model = not (folder / "config.json").exists() and original_shards(folder) == meta.shards
    config = AutoConfig.for_model(**copy.deepcopy(meta.config))
    return ModelSource(str(folder if is_folders_model else meta.shards[0]), None, config, trust_remote_code, meta)


def refuse_other_files(folder: Path) -> None:
    """For a folder that lacks the files of a transformers model, in case it holds a quantised one under other names."""
    for pattern, method in {"*.gguf": "gguf", "quantize_config.json": "gptq", "output*.safetensors": "exl2"}.items():
        if any(folder.glob(pattern)):
            raise unsupported_quantization(str(folder), method)


def _folder_config(folder: Path) -> Path:
    if not holds_model(folder):
        refuse_adapter_as_model(folder)
    if (folder / "config.json").is_file():
        return folder / "config.json"
    refuse_other_files(folder)
    raise InputError(
        f"Model folder '{folder}' has no config.json. "
        "Give a folder written by save_pretrained, or one with Meta's consolidated.00.pth."
    )


def _read_config(name: str, commit: str | None, config_file: Path, trust_remote_code: bool) -> Any:
    try:
        return AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each model's config validates its fields in its own way.
        if not trust_remote_code and "auto_map" in json_values(config_file):
            raise InputError(
                f"Model '{name}' runs Python code of its own. Read that code, and pass --trust-remote-code to allow it."
            ) from error
        # A failed validation says only which check it was.
        cause = error.__cause__ if isinstance(error, StrictDataclassError) and error.__cause__ else error
        raise InputError(f"The config of model '{name}' cannot be read: {first_line(cause)}.") from error


# MERGED from anytune.models.loading.source: Keeps transformers' reports out of ours, which say the same things once.
@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(_without_bar) if bars else None
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.set_tqdm_hook(hook)


def _without_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return factory(*args, **{**kwargs, "disable": True})
