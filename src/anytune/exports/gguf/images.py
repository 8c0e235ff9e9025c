"""How llama.cpp must prepare an image and put it in a prompt, so that the model gets the tokens of training."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.chat.named import literal
from anytune.images.processor import Processor
from anytune.models.gguf_families import PROJECTORS
from anytune.models.loading.source import ModelSource

# Stands for an image in llama.cpp's prompts. llama-server puts random letters in it.
MARKER = "<__media__>"
# llama.cpp gives a template the marker as text. This turns it back into image parts. It is one line, as `_FOLD_SYSTEM`.
_AS_PARTS = (
    "{% set seen = namespace(messages=[], parts=[], marker='') %}{% for given in messages %}"
    "{% set whole = given.content if given.content is string "
    "else (given.content or []) | map(attribute='text') | join %}"
    "{% if '<__media_' in whole %}{% set seen.parts = [] %}"
    "{% set seen.marker = '<__media_' ~ whole.split('<__media_')[1].split('>')[0] ~ '>' %}"
    "{% for piece in whole.split(seen.marker) %}"
    "{% if not loop.first %}{% set seen.parts = seen.parts + [{'type': 'image'}] %}{% endif %}"
    "{% if piece %}{% set seen.parts = seen.parts + [{'type': 'text', 'text': piece}] %}{% endif %}{% endfor %}"
    "{% set seen.messages = seen.messages + [{'role': given.role, 'content': seen.parts}] %}"
    "{% else %}{% set seen.messages = seen.messages + [given] %}{% endif %}{% endfor %}"
)
_RESIZES = (
    "llama.cpp resizes images with another filter, and pads some that training stretched, which can change answers"
)


@dataclass(frozen=True)
class ImageHandling:
    """What llama.cpp is told about images, and where it still differs from the processor."""

    # The chat template that training used for chats with images, and the token that it writes for one.
    template: str
    token: str
    # The texts that llama.cpp itself writes before and after an image, which the template must then leave out.
    added: tuple[str, str] = ("", "")
    # The text that the processor writes on both sides of an image and llama.cpp does not.
    missing: str = ""
    # By their keys under `clip.vision`.
    settings: dict[str, Any] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()

    @property
    def _spellings(self) -> list[str]:
        return list(dict.fromkeys((self.token.join(self.added), self.token)))

    def with_markers(self, prompt: str) -> str:
        """The text from which llama.cpp makes the tokens that training made from `prompt`."""
        for spelling in self._spellings:
            prompt = prompt.replace(spelling, self.missing + MARKER + self.missing)
        return prompt

    def template_for(self, for_text: str, for_images: str) -> str:
        """One template: `for_images` and then `with_markers` for chats with markers, `for_text` for the rest."""
        marker = f"{literal(self.missing)} ~ seen.marker ~ {literal(self.missing)}"
        filters = "".join(f" | replace({literal(spelling)}, {marker})" for spelling in self._spellings)
        # Jinja drops a line break at a template's end. The expressions keep other white space from being trimmed.
        for_text, for_images = ("{{ '' }}" + x.removesuffix("\n") + "{{ '' }}" for x in (for_text, for_images))
        return (
            f"{_AS_PARTS}{{% if seen.marker %}}{{% set messages = seen.messages %}}{{% set written %}}{for_images}"
            f"{{% endset %}}{{{{ written{filters} }}}}{{% else %}}{for_text}{{% endif %}}"
        )


def image_handling(source: ModelSource, template: str) -> ImageHandling:
    processor, kind = source.processor, PROJECTORS[source.config.model_type]
    usual = ImageHandling(template, processor.image_token)
    handling = {"idefics3": _tiled, "gemma3": _fixed_size}.get(kind, _any_size)(usual, source)
    if not _setting(processor, "do_resize"):
        handling = replace(handling, limits=(*handling.limits, "llama.cpp ignores do_resize, and always resizes."))
    return replace(handling, settings=handling.settings | _normalisation(processor))


def _setting(processor: Processor, name: str) -> Any:
    return processor.args.get(name, getattr(processor.image_processor, name, None))


def _normalisation(processor: Processor) -> dict[str, list[float]]:
    """llama.cpp always divides by 255 and normalises, so any other scale goes into the mean and the deviation."""
    scale = 255 * (_setting(processor, "rescale_factor") if _setting(processor, "do_rescale") else 1)
    found = {}
    for name, neutral in (("image_mean", 0), ("image_std", 1)):
        values = _setting(processor, name) if _setting(processor, "do_normalize") else neutral
        found[name] = [x / scale for x in (values if isinstance(values, (list, tuple)) else [values] * 3)]
    return found


def _tiled(usual: ImageHandling, source: ModelSource) -> ImageHandling:
    processor, tile = source.processor, source.config.vision_config.image_size
    longest = _setting(processor, "size")["longest_edge"]
    if _setting(processor, "do_image_splitting") and longest > tile:
        return replace(usual, settings={"preproc_image_size": longest}, limits=(f"{_RESIZES}.",))
    # Without a size to scale to, llama.cpp cuts no tiles. It still writes the text that ends them.
    limits = [f"{_RESIZES}. It leaves an image of {tile} x {tile} pixels as it is."]
    if not any(f"{breaks}{usual.token}" in usual.template for breaks in ("\n\n", r"\n\n")):
        limits.append(
            "llama.cpp writes a token of two line breaks before an image that is not split, and training did not. "
            f"For the same tokens, train with splitting, or with a chat template that writes them before {usual.token}."
        )
    return replace(usual, added=("\n\n", ""), limits=tuple(limits))


def _fixed_size(usual: ImageHandling, source: ModelSource) -> ImageHandling:
    side = source.config.vision_config.image_size
    limits = [f"{_RESIZES}. It leaves an image of {side} x {side} pixels as it is."]
    if source.processor.args.get("do_pan_and_scan"):
        limits.append("llama.cpp has no pan and scan, so a wide or tall image lacks the crops that training added.")
    return replace(usual, missing="\n\n", limits=tuple(limits))


def _any_size(usual: ImageHandling, source: ModelSource) -> ImageHandling:
    vision, size = source.config.vision_config, _setting(source.processor, "size")
    step, least, most = vision.patch_size * vision.spatial_merge_size, size["shortest_edge"], size["longest_edge"]
    # Older releases take these bounds only as flags.
    tokens = max(1, math.ceil(least / step**2)), max(1, most // step**2)
    limits = [
        f"{_RESIZES}. It leaves one as it is if its sides are multiples of {step}, with {least:,} to {most:,} pixels."
    ]
    if positions := getattr(vision, "num_position_embeddings", None):
        side = math.isqrt(positions) * vision.patch_size
        limits.append(
            f"llama.cpp b9222 interpolates the tower's positions a little otherwise, except at {side} x {side} pixels."
        )
    return replace(
        usual,
        added=("<|vision_start|>", "<|vision_end|>"),
        settings={"image_min_pixels": least, "image_max_pixels": most},
        flags=("--image-min-tokens", str(min(tokens)), "--image-max-tokens", str(tokens[1])),
        limits=tuple(limits),
    )
