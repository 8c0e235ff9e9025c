"""The linear layers of a decoder on which an adapter would learn nothing, or that cannot be quantised."""

import re
from collections.abc import Mapping

from torch import nn

_STATE_SPACE = ("x_proj", "dt_proj", "out_proj")
# By the class of their owner. State-space mixers hand these weights to their kernels.
_NEVER_CALLED = {
    r"Mamba.*Mixer|BambaMixer|FalconH1Mixer|MambaLayer$": _STATE_SPACE,
    r"AltUp$": ("correction_coefs",),
}
# Gemma 3n clamps the weight in place. The others cast their input to its dtype, which packed would be bytes.
_ALSO_READ = {r"AltUp$": ("prediction_coefs",), r"Indexer$": ("weights_proj",), r"LoopMessageGate$": ("down_proj",)}
# An indexer or a patcher only chooses tokens, and cross-attention has nothing to read in a text.
_NO_GRADIENT_CLASSES = r"Indexer$|^BltPatcher$|^MllamaCrossAttentionDecoderLayer$"
_NO_GRADIENT_NAMES = ("encoder_attn", "crossattention", "pooler")


def read_not_called(decoder: nn.Module) -> set[nn.Module]:
    """The model reads their weights, so these can be neither adapted nor quantised."""
    return _children(decoder, _NEVER_CALLED)


def read_and_called(decoder: nn.Module) -> set[nn.Module]:
    """These can be adapted, but not quantised."""
    return _children(decoder, _ALSO_READ)


def _children(decoder: nn.Module, table: Mapping[str, tuple[str, ...]]) -> set[nn.Module]:
    return {
        child
        for owner in decoder.modules()
        for pattern, names in table.items()
        if re.search(pattern, type(owner).__name__)
        for name, child in owner.named_children()
        if name in names
    }


def without_gradient(decoder: nn.Module) -> set[nn.Module]:
    """The loss of a text does not depend on their weights, or not smoothly."""
    return {
        module
        for name, block in decoder.named_modules()
        if name.rpartition(".")[2] in _NO_GRADIENT_NAMES or re.search(_NO_GRADIENT_CLASSES, type(block).__name__)
        for module in block.modules()
    }
