"""The linear layers of a decoder on which an adapter would learn nothing, or that cannot be quantised."""

import re

from torch import nn

_STATE_SPACE = ("x_proj", "dt_proj", "out_proj")
# By the class of their owner. State-space mixers hand these weights to their kernels.
_NEVER_CALLED = {
    r"Mamba.*Mixer|BambaMixer|FalconH1Mixer|MambaLayer$": _STATE_SPACE,
    r"AltUp$": ("correction_coefs",),
}
# An indexer or a patcher only chooses tokens, and cross-attention has nothing to read in a text.
_NO_GRADIENT_CLASSES = r"Indexer$|^BltPatcher$|^MllamaCrossAttentionDecoderLayer$"
_NO_GRADIENT_NAMES = ("encoder_attn", "crossattention", "pooler")


def read_not_called(decoder: nn.Module) -> set[nn.Module]:
    """The model reads their weights, so these can be neither adapted nor quantised."""
    return {
        child
        for owner in decoder.modules()
        for pattern, names in _NEVER_CALLED.items()
        if re.search(pattern, type(owner).__name__)
        for name, child in owner.named_children()
        if name in names
    }


def clamped_in_place(decoder: nn.Module) -> set[nn.Module]:
    """Gemma 3n writes to their weights in training, so these can be adapted but not quantised."""
    return {
        owner.get_submodule("prediction_coefs") for owner in decoder.modules() if hasattr(owner, "prediction_coefs")
    }


def without_gradient(decoder: nn.Module) -> set[nn.Module]:
    """The loss of a text does not depend on their weights, or not smoothly."""
    return {
        module
        for name, block in decoder.named_modules()
        if name.rpartition(".")[2] in _NO_GRADIENT_NAMES or re.search(_NO_GRADIENT_CLASSES, type(block).__name__)
        for module in block.modules()
    }
