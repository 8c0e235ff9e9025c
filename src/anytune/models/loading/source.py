"""Finds a model on the Hub or in a folder, and reads everything about it but its weights."""

import copy
import functools
import json
from collections.abc import Iterator, Mapping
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
from anytune.images.families import why_no_images
from anytune.images.processor import Processor
from anytune.model_types import CausalLM, ModelConfig, Tokenizer
from anytune.models.loading.folders import (
    has_only_unquantized_weights,
    holds_model,
    is_vocabulary,
    json_values,
    leftover_quantization,
    refuse_adapter_as_model,
)
from anytune.models.loading.hub import (
    fetch_tokenizer_files,
    hub_file,
    is_offline,
    is_tokenizer_cached,
    listed_files,
    newest_file,
    remember_cached_tokenizer,
)
from anytune.models.loading.model_class import auto_class, names_remote_code, why_not_trainable
from anytune.models.loading.original_llama import OriginalLlama, original_shards, read_original_llama
from anytune.models.loading.quantization import PackedFormat, quantization_key, read_format, unsupported_quantization
from anytune.models.rotary import depends_on_length, rope_kinds
from anytune.models.towers import leave_out_towers, vision_towers
from anytune.notices import notify_once

# Where older multimodal checkpoints have their chat template, which only a processor reads.
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# A tokenizer that needs no vocabulary file, such as ByT5's, has a token for each byte.
_BYTE_TOKENS = 256


@dataclass(frozen=True)
class ModelSource:
    """A model's location and config, from which its tokenizer, files and meta model are read on demand."""

    # A Hub id, or the absolute path of a folder or of a `consolidated.NN.pth` file.
    name: str
    # The Hub commit that every file is read from; None for a folder.
    commit: str | None
    config: ModelConfig
    trust_remote_code: bool
    # Set for a checkpoint in the original Llama format, which has no config.json.
    original_llama: OriginalLlama | None = None
    # How the checkpoint is quantised. `config` has its quantization_config removed.
    packed_as: PackedFormat | None = None
    # The recipe's `rope_scaling`, which is applied to `config` but is not in the model's files.
    rope_scaling: dict[str, Any] | None = None
    # Whether config.json ties the head although the checkpoint has a separate one. `config` is corrected.
    is_falsely_tied: bool = False
    # Whether the model is built with its vision tower, and the recipe's settings for its image processor.
    sees: bool = False
    processor_args: Mapping[str, Any] | None = None

    @property
    def quantization(self) -> str | None:
        """The checkpoint's own quantisation: "nf4", "fp4", "fp8", "mxfp4" or None."""
        return self.packed_as.kind if self.packed_as else None

    def quantize_for(self, asked: str) -> str:
        """The recipe's `quantize` as it applies to this model. A quantised checkpoint keeps its own format."""
        if (own := self.quantization) is None:
            return asked
        if asked not in ("none", own):
            notify_once(
                f"quantize is '{asked}', but '{self.name}' is already in {own.upper()}, and stays so. "
                "Quantising it again could only lose precision."
            )
        return "nf4" if own == "nf4" else "none"

    @property
    def text_config(self) -> ModelConfig:
        return self.config.get_text_config(decoder=True)

    @property
    def says_tied(self) -> bool:
        """Whether the model's config.json ties the head to the embedding, rightly or not."""
        return bool(self.is_falsely_tied or getattr(self.config, "tie_word_embeddings", False))

    @property
    def context_length(self) -> int | None:
        length = getattr(self.text_config, "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def max_row_tokens(self) -> int | None:
        """The longest row that the model takes, or None if it has no limit. Dynamic RoPE runs past the context."""
        return None if "dynamic" in rope_kinds(self.text_config) else self.context_length

    @property
    def checkpoint_dtype(self) -> torch.dtype:
        # gpt-oss's config names no dtype. The unquantised weights of a quantised model are then taken to be bf16.
        dtype = self.config.dtype or self.text_config.dtype or (self.packed_as and torch.bfloat16)
        return dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32

    def file(self, filename: str, trusts_cache: bool = False) -> Path | None:
        """One of the model's files, downloaded if need be; None if the model has no such file. See `hub_file`."""
        if self.commit is None:
            folders = self.original_llama.folders if self.original_llama else [Path(self.name)]
            return next((folder / filename for folder in folders if (folder / filename).is_file()), None)
        return hub_file(self.name, self.commit, filename, trusts_cache)

    def read_json(self, filename: str, trusts_cache: bool = False) -> dict[str, Any]:
        """The values of one of the model's JSON files; empty if the model has no such file."""
        if self.original_llama and filename == "config.json":
            return copy.deepcopy(self.original_llama.config)
        if (file := self.file(filename, trusts_cache)) is None:
            return {}
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"'{file}' is damaged: {first_line(error)}. Download the model again.") from error

    def tokenizer(self, folder: Path | None = None) -> Tokenizer:
        """The tokenizer saved in `folder` if there is one, and otherwise the model's."""
        is_saved = folder is not None and (folder / "tokenizer_config.json").is_file()
        where, revision = (str(folder), None) if is_saved else (self.name, self.commit)
        # Remote code may read any file, so its tokenizer is never known to be fully cached.
        commit = None if self.trust_remote_code else revision
        is_cached = commit is not None and is_tokenizer_cached(where, commit)
        is_local = is_cached or (revision is not None and is_offline(where))
        options = {"revision": revision, "trust_remote_code": self.trust_remote_code, "local_files_only": is_local}
        if is_mistral_common_available():
            # With mistral_common, which vLLM installs, transformers builds a tokenizer without template or offsets.
            options["mistral_format"] = False
        if revision is not None and not is_cached:
            fetch_tokenizer_files(where, revision)
        # Remote code may keep its vocabulary under any name.
        files = listed_files(where, revision) if revision else [file.name for file in Path(where).glob("*")]
        lacks_files = bool(files) and not self.trust_remote_code and not any(map(is_vocabulary, files))
        try:
            with collector_paused():
                if self.original_llama and not is_saved:
                    return self.original_llama.tokenizer.build()
                tokenizer = AutoTokenizer.from_pretrained(where, **options)
        except Exception as error:  # transformers and tokenizers raise many kinds for a damaged file.
            if lacks_files:
                raise _no_tokenizer(where) from error
            raise InputError(f"The tokenizer of '{where}' cannot be read: {first_line(error)}.") from error
        # Without the files, transformers builds a tokenizer that has little more than its special tokens.
        if len(tokenizer) - len(tokenizer.added_tokens_decoder) < (_BYTE_TOKENS if lacks_files else 1):
            raise _no_tokenizer(where)
        if not tokenizer.chat_template and self.text_config is not self.config:
            tokenizer.chat_template = self.processor_template()
        if is_local:
            # save_pretrained would otherwise write this option into tokenizer_config.json.
            tokenizer.init_kwargs["local_files_only"] = False
        elif commit is not None:
            remember_cached_tokenizer(where, commit, tokenizer)
        return tokenizer

    @functools.cached_property
    def processor(self) -> Processor:
        """The model's image processor. Raises InputError if it has none that anytune can use."""
        if reason := why_no_images(self.config):
            raise InputError(f"'{self.name}' cannot be given images: {reason}.")
        if not (files := [file for name in _PROCESSOR_FILES if (file := self.file(name))]):
            raise InputError(
                f"'{self.name}' has no {_PROCESSOR_FILES[0]}, which images need. Save the model's processor in its "
                "folder, with AutoProcessor.from_pretrained(BASE).save_pretrained(FOLDER)."
            )
        saved = self.read_json(_PROCESSOR_FILES[1])
        return Processor(files[0].parent, self.config, self.tokenizer(), saved, self.processor_args or {})

    def processor_settings(self) -> list[Any]:
        """All that decides how an image is processed, as JSON."""
        return [*map(self.read_json, (*_PROCESSOR_FILES, PROCESSOR_TEMPLATE_FILE)), dict(self.processor_args or {})]

    def processor_template(self) -> str | None:
        """The chat template that only the processor reads, if the model has one."""
        return self.read_json(PROCESSOR_TEMPLATE_FILE, trusts_cache=True).get("chat_template")

    def seeing(self) -> "ModelSource":
        """The same model with its vision tower. Raises InputError if it cannot be given images."""
        if self.sees:
            return self
        source = replace(self, sees=True)
        vars(source)["processor"] = self.processor
        if not vision_towers(source.meta_model()):
            raise InputError(f"'{self.name}' cannot be given images: it is saved without its vision tower.")
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if "mrope_section" in rope and depends_on_length(self.text_config):
            raise InputError(
                f"Images cannot be trained with {rope['rope_type']} RoPE. Pass --rope-scaling yarn:FACTOR."
            )
        return source

    @functools.cached_property
    def without_tower(self) -> "ModelSource":
        return replace(self, sees=False) if self.sees else self

    def meta_model(self) -> CausalLM:
        """The model on the meta device, for checks before loading. Callers share it and must not change it."""
        return self._meta_model

    @functools.cached_property
    def _meta_model(self) -> CausalLM:
        if reason := why_not_trainable(self.config):
            raise untrainable(self.name, self.config, reason)
        return self.build(self.config)

    def build(self, config: ModelConfig, **options: Any) -> CausalLM:
        """A new meta model without the towers that go unused, from this model's config or a changed copy of it."""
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
        leave_out_towers(model, self.sees)
        return model


def _no_tokenizer(where: str) -> InputError:
    return InputError(
        f"'{where}' has no tokenizer files, such as tokenizer.json. Save the model's tokenizer in its folder, "
        "with AutoTokenizer.from_pretrained(BASE).save_pretrained(FOLDER)."
    )


def untrainable(name: str, config: ModelConfig, reason: str) -> InputError:
    """The error for a model whose task is not next-token prediction on text."""
    return InputError(
        f"Model '{name}' ({config.model_type}) is not a causal language model that trains on text: {reason}."
    )


def _fetches_code(config: ModelConfig) -> bool:
    """Whether building the model fetches remote code, which transformers does only once for each class.

    Otherwise transformers hands `code_revision` to the model's constructor, which refuses it.
    """
    known = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    is_fetched = known is not None and not known.__module__.startswith("transformers.")
    return names_remote_code(config) and not is_fetched


def is_hub_id(name: str) -> bool:
    """Whether `name` is a Hub id: false for whatever is, or looks meant to be, a local path."""
    path = Path(name).expanduser()
    return not (path.exists() or path.is_absolute() or name.startswith((".", "~")) or name.count("/") > 1)


def find_model(name: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelSource:
    """Locate the model that `name` gives, and read its config. Any adapter beside its weights is ignored."""
    folder = Path(name).expanduser()
    if folder.exists() and revision is not None:
        kind = "a folder" if folder.is_dir() else "a file"
        raise InputError(f"revision '{revision}' names a Hub commit, but model '{name}' is {kind}. Leave it out.")
    if folder.exists() and not (folder / "config.json").is_file() and original_shards(folder):
        return _original_llama_source(folder, trust_remote_code)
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
    if commit is None and (key := quantization_key(values)) and has_only_unquantized_weights(folder):
        raise leftover_quantization(name, key)
    packed_as = read_format(name, values)
    config = _read_config(name, commit, config_file, trust_remote_code)
    for part in (config, config.get_text_config(decoder=True)):
        # transformers would hand the loading to a quantiser of its own.
        vars(part).pop("quantization_config", None)
    return _without_false_tie(ModelSource(name, commit, config, trust_remote_code, packed_as=packed_as))


def _without_false_tie(source: ModelSource) -> ModelSource:
    """Untie a head that is tied only by the default of a multimodal wrapper's config, as in Mistral Small."""
    outer, inner = (getattr(x, "tie_word_embeddings", None) for x in (source.config, source.text_config))
    if not outer or inner is not False:
        return source
    weight_map = source.read_json("model.safetensors.index.json", trusts_cache=True).get("weight_map")
    keys = weight_map if isinstance(weight_map, dict) else ()
    if not all(any(key.endswith(end) for key in keys) for end in ("lm_head.weight", "embed_tokens.weight")):
        return source
    source.config.tie_word_embeddings = False
    return replace(source, is_falsely_tied=True)


def _original_llama_source(path: Path, trust_remote_code: bool) -> ModelSource:
    # In the Hub's cache a file is a link to a blob, which has neither its name nor its neighbours.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    llama = read_original_llama(original_shards(path))
    folder = llama.shards[0].parent
    is_only_model = not (folder / "config.json").exists() and original_shards(folder) == llama.shards
    config = AutoConfig.for_model(**copy.deepcopy(llama.config))
    return ModelSource(str(folder if is_only_model else llama.shards[0]), None, config, trust_remote_code, llama)


def refuse_other_files(folder: Path) -> None:
    """Refuse by name a folder that holds a GGUF, GPTQ or EXL2 model instead of transformers' files."""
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


def _read_config(name: str, commit: str | None, config_file: Path, trust_remote_code: bool) -> ModelConfig:
    try:
        return AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each model's config validates its fields in its own way.
        if not trust_remote_code and "auto_map" in json_values(config_file):
            raise InputError(
                f"Model '{name}' runs Python code of its own. Read that code, and pass --trust-remote-code to allow it."
            ) from error
        # A failed validation names only its check, and its cause says what is wrong.
        cause = error.__cause__ if isinstance(error, StrictDataclassError) and error.__cause__ else error
        raise InputError(f"The config of model '{name}' cannot be read: {first_line(cause)}.") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' warnings and progress bars meanwhile, since anytune reports the same things."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(hook)
