"""An adapter as a GGUF file, which llama.cpp applies to a base."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from gguf import LlamaFileType
from torch import Tensor

from anytune.exports.change import Change
from anytune.exports.comparison import Agreement, compare, require_exact
from anytune.exports.gguf.adapter_base import describe_base
from anytune.exports.gguf.checks import read_back
from anytune.exports.gguf.files import GgufFile, Stored, write_file
from anytune.exports.gguf.layout import EMBEDDING, Place, places_of
from anytune.exports.gguf.quants import Kind
from anytune.exports.gguf.usage import ADAPTER_FILE, Usage, file_name
from anytune.exports.subject import Subject
from anytune.exports.written import Request, Written
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.token_rows import Rows
from anytune.models.gguf_families import gguf_family
from anytune.models.loading.stored import Blockwise
from anytune.models.vocabulary import is_tied

_QUANT = "f32"


def write_adapter(subject: Subject, request: Request) -> Written:
    usage, source, path = Usage(subject), subject.source, request.staging / file_name(ADAPTER_FILE, _QUANT, request)
    places = places_of(source, subject.vocabulary, is_tied(source.meta_model()))
    base, commands = describe_base(subject, usage, places, request)

    weights = subject.base.tensors(subject.lora.tokens)
    matrices = dict(x for name, place in places.items() for x in _matrices(subject.lora, name, place, weights[name]))
    metadata: dict[str, Any] = {
        "general.architecture": gguf_family(source).architecture,
        "general.type": "adapter",
        "general.file_type": int(LlamaFileType.ALL_F32),
        "adapter.type": "lora",
        # With this, llama.cpp does not divide by the rank, which may differ from layer to layer.
        "adapter.lora.alpha": 0.0,
    }
    shapes = {name: tuple(matrix.shape) for name, matrix in matrices.items()}
    write_file(path, metadata, {name: Stored(x, Kind.F32) for name, x in shapes.items()}, matrices.items())

    file = read_back(path, metadata, shapes)
    require_exact(agreement := _compared(subject, file, places, weights))
    using, limits = usage.write(request, _QUANT, base)
    if base.is_unquantised:
        given = GgufFile(base.path)
        found = _compared(subject, file, places, {name: place.restored(given) for name, place in places.items()})
        agreement = replace(agreement, divergence=found.divergence, same_token=found.same_token)
        limits.append(
            f"the adapter was trained on {subject.kind.upper()} weights, and '{base.path.name}' holds the originals. "
            f"That moves its predictions by a KL divergence of {found.divergence:.2g}; leaving the adapter out moves "
            f"them by {found.base_divergence:.2g}. For the very model that was trained, leave out --base."
        )
    return Written(agreement, [*commands, *using], limits=limits)


def _compared(subject: Subject, file: GgufFile, places: dict[str, Place], base: dict[str, Blockwise]) -> Agreement:
    """The adapter in `file`, on the weights of `base`."""
    applied = {name: _applied(file, place, base[name]) for name, place in places.items()}
    return compare(subject, subject.merged_config(), subject.merge.tensors() | applied)


def _matrices(lora: Lora, name: str, place: Place, weight: Blockwise) -> Iterator[tuple[str, Tensor]]:
    """Nothing, unless the weight is trained."""
    module, stored, pairs = name.removesuffix(".weight"), place.names[0], []
    if (own := lora.modules.get(module)) is not None:
        b, a = own.b.float() * lora.scale(own), own.a.float()
        pairs.append((a.T, b.T) if own.is_embedding else (b, a))
    if (rows := lora.tokens.trained.get(module)) is not None:
        pairs.append(_as_product(rows, weight))
    if pairs:
        b, a = place.of_product(torch.cat([b for b, _ in pairs], 1), torch.cat([a for _, a in pairs]))
        # An embedding's first matrix is the one that is looked up.
        yield f"{stored}.lora_a", b if stored == EMBEDDING else a
        yield f"{stored}.lora_b", a.T if stored == EMBEDDING else b


def _as_product(rows: Rows, table: Blockwise) -> tuple[Tensor, Tensor]:
    """To replace some rows is to add a product: one matrix picks them, and the other holds their changes."""
    ids, changes = torch.tensor(rows.ids), rows.values.detach().to("cpu", torch.float32, copy=True)
    for start, block in table.numbered():
        inside = (ids >= start) & (ids < start + len(block))
        changes[inside] -= block[ids[inside] - start].float()
    return F.one_hot(ids, table.shape[0]).T.float(), changes


def _applied(file: GgufFile, place: Place, weight: Blockwise) -> Blockwise:
    """The base's weight with what llama.cpp would add to it."""
    stored = place.names[0]
    if f"{stored}.lora_a" not in file.index:
        return weight
    a, b = (file.read(f"{stored}.lora_{letter}").float() for letter in "ab")
    left, right = (a, b.T) if stored == EMBEDDING else place.of_product(b, a, back=True)
    alpha = file.metadata["adapter.lora.alpha"]
    return Change({}, (right.T, left.T) if place.transposed else (left, right), alpha / len(right) or 1.0).on(weight)
