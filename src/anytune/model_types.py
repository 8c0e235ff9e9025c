"""Static types for the transformers objects that anytune handles: a model, its decoder, config and tokenizer.

The classes list what anytune uses of each object, for mypy. They are never instantiated, so `isinstance` is always
false for them. Importing this module imports neither torch nor transformers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, overload

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.nn import Module
else:
    Module = object


class ModelConfig(Protocol):
    """A transformers `PreTrainedConfig`. The fields that only some families have are untyped."""

    model_type: str
    name_or_path: str
    architectures: list[str] | None
    is_encoder_decoder: bool
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int

    def get_text_config(self, decoder: bool | None = None) -> ModelConfig: ...
    def to_dict(self) -> dict[str, Any]: ...
    def save_pretrained(self, save_directory: str | Path) -> None: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: Any) -> None: ...


class DecoderLayer(Module):
    """One layer of a decoder. Its submodules differ between families, so they are untyped."""

    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: Any) -> None: ...


class TextDecoder(Module):
    """The embedding, layers and final norm of a causal LM, without its head: what `model.get_decoder()` returns.

    Llama-like decoders name their parts as below. Others, such as GPT-2's, do not.
    """

    config: ModelConfig
    embed_tokens: nn.Embedding
    layers: Sequence[DecoderLayer]
    norm: nn.Module
    rotary_emb: nn.Module
    get_input_embeddings: Callable[[], nn.Embedding]
    # Granite's.
    embedding_multiplier: float
    # Gemma 4's.
    hidden_size_per_layer_input: int
    get_per_layer_inputs: Callable[..., torch.Tensor]
    project_per_layer_inputs: Callable[..., torch.Tensor]
    # Added by anytune: the model's `Compute`, and whether it has recurrent layers.
    compute: Any
    carries_state: bool
    # Added with the fused blocks: the `Family`, the attention that passed the self-test, and `FlatDecoder`'s methods.
    family: Any
    tested_attention: str
    run_flat: Callable[..., torch.Tensor]
    why_not_flat: Callable[..., str]


class CausalLM(Module):
    """A transformers `PreTrainedModel` with a language-model head, with real weights or on the meta device."""

    config: ModelConfig
    generation_config: Any
    name_or_path: str
    device: torch.device
    dtype: torch.dtype
    base_model: nn.Module
    base_model_prefix: str
    all_tied_weights_keys: dict[str, str]
    supports_gradient_checkpointing: bool
    get_decoder: Callable[[], TextDecoder]
    get_input_embeddings: Callable[[], nn.Embedding]
    get_output_embeddings: Callable[[], nn.Linear]
    can_generate: Callable[[], bool]
    initialize_weights: Callable[[], None]
    generate: Callable[..., Any]
    save_pretrained: Callable[..., None]
    gradient_checkpointing_enable: Callable[..., None]
    disable_input_require_grads: Callable[[], None]
    from_pretrained: Callable[..., Any]
    # Added by anytune: the `FullWeights` that train, and the head's `LogitTransform` after `speed_up`.
    fully_trained: Any
    logit_transform: Any


class Tokenizer(Protocol):
    """A transformers tokenizer, usually a `PreTrainedTokenizerFast`."""

    name_or_path: str
    chat_template: str | dict[str, str] | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    bos_token_id: int | None
    eos_token_id: int | None
    pad_token_id: int | None
    unk_token_id: int | None
    vocab_size: int
    vocab_files_names: dict[str, str]
    special_tokens_map: dict[str, Any]
    split_special_tokens: bool
    init_kwargs: dict[str, Any]
    # Ids to `tokenizers.AddedToken`.
    added_tokens_decoder: dict[int, Any]
    # The `tokenizers.Tokenizer` beneath a fast tokenizer.
    backend_tokenizer: Any

    def __len__(self) -> int: ...
    def __call__(self, text: str | Sequence[str], **options: Any) -> Any: ...
    def encode(self, text: str, **options: Any) -> list[int]: ...
    def decode(self, token_ids: int | Sequence[int], **options: Any) -> str: ...
    def get_vocab(self) -> dict[str, int]: ...
    def get_added_vocab(self) -> dict[str, int]: ...
    def add_tokens(self, new_tokens: Sequence[Any], special_tokens: bool = False) -> int: ...
    def apply_chat_template(self, conversation: Sequence[Any], **options: Any) -> Any: ...
    def save_pretrained(self, save_directory: str | Path, **options: Any) -> tuple[str, ...]: ...
    @overload
    def convert_ids_to_tokens(self, ids: int) -> str: ...
    @overload
    def convert_ids_to_tokens(self, ids: Sequence[int]) -> list[str]: ...
    @overload
    def convert_tokens_to_ids(self, tokens: str) -> int: ...
    @overload
    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int]: ...
