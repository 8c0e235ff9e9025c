"""transformers finds a model's decoder and head by the names of attributes, which mislead it in a few families."""

from typing import Any

from anytune.nn.instances import extend


class _HoldsCausalLm:
    """For a wrapper that takes the whole language model inside it for its decoder, and so finds no head."""

    def get_decoder(self: Any) -> Any:
        return self.language_model.get_decoder()

    def get_output_embeddings(self: Any) -> Any:
        return self.language_model.get_output_embeddings()


class _CallsItsHeadDecoder:
    def get_decoder(self: Any) -> Any:
        return self.base_model


def mend_lookups(model: Any) -> None:
    head = model.get_output_embeddings()
    if head is None and hasattr(getattr(model, "language_model", None), "lm_head"):
        extend(model, _HoldsCausalLm)
    elif model.get_decoder() is head:
        extend(model, _CallsItsHeadDecoder)
