"""The teacher of a distillation: a frozen model, which reads a step's rows before the student does.

Only its last hidden states are kept. Its head turns them into logits a chunk at a time, beside the student's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anytune.data.batching import Limits, Packing
from anytune.data.collating import lay_out
from anytune.data.examples import Unit
from anytune.errors import InputError, TrainingError
from anytune.hardware.device import Device
from anytune.hardware.precision import Precision
from anytune.inference.long_units import Recording
from anytune.inference.passes import LossSums, Pass, Scores, run_passes
from anytune.inference.trained_model import TrainedModel
from anytune.model_types import Tokenizer
from anytune.models.adapters.lora import Lora
from anytune.models.loading.load import load_model, refuse_if_not_causal
from anytune.models.loading.storage import Storage, choose_storage
from anytune.models.network import Network, why_no_sharing
from anytune.models.overflow import upcast
from anytune.models.rotary import depends_on_length
from anytune.planner.footprint import CodePaths
from anytune.planner.rollouts import TeacherSize
from anytune.planner.sizing import reads_stored_weights
from anytune.recipe.schema import Recipe


class Teacher:
    """It is checked when it is made, and has no weights until `load`."""

    network: Network

    def __init__(self, recipe: Recipe) -> None:
        if recipe.teacher is None:
            raise InputError("Objective 'distill' needs a teacher: pass --teacher with a model or a run.")
        keys = {"device": "cpu", "precision": "fp32", "trust_remote_code": recipe.trust_remote_code}
        keys |= {} if recipe.teacher_quantize == "none" else {"quantize": recipe.teacher_quantize}
        try:
            self._opened = TrainedModel(recipe.teacher, keys)
        except InputError as error:
            raise InputError(f"The teacher cannot be opened. {error}") from error
        self.name, self.source, self._is_reference = recipe.teacher, self._opened.source, recipe.kernels == "reference"

    @classmethod
    def of(cls, recipe: Recipe) -> "Teacher | None":
        return cls(recipe) if recipe.objective == "distill" else None

    def digest(self) -> str:
        return self._opened.digest()

    def check_vocabulary(self, student: Tokenizer) -> None:
        """One side alone may have a token for padding, which is often added and never predicted."""
        tokenizers = self._opened.encoder.tokenizer, student
        own, theirs = ({token: text for text, token in x.get_vocab().items()} for x in tokenizers)
        unused = {x for y in tokenizers for x in {y.pad_token_id, y.unk_token_id} - {y.eos_token_id}}
        compared = (own.keys() & theirs.keys()) | ((own.keys() ^ theirs.keys()) - unused)
        if differing := [token for token in compared if own.get(token) != theirs.get(token)]:
            token = min(differing)
            first, second = (repr(x[token]) if token in x else "no token" for x in (own, theirs))
            raise InputError(
                f"Teacher '{self.name}' has another vocabulary than the model: id {token:,} is {first} to the teacher "
                f"and {second} to the model. Take a teacher of the model's family, or have this one write answers "
                "with 'anytune predict' and train on those."
            )

    def check_context(self, longest_row: int) -> None:
        if (context := self.source.max_row_tokens) and longest_row > context:
            raise InputError(
                f"A row may have {longest_row:,} tokens, but the context of teacher '{self.name}' is {context:,}. "
                f"Pass --max-length {context}."
            )

    def _storage(self, device: Device, precision: Precision) -> Storage:
        model, quantize = self.source.meta_model(), self._opened.recipe.quantize
        storage = choose_storage(self.source, model, device.torch_device, precision.compute, quantize, precision.int16)
        is_narrow = bool(storage.narrow) and not self._is_reference and reads_stored_weights(device, storage)
        return replace(storage, narrow_vocabulary=is_narrow)

    def size(self, device: Device, precision: Precision) -> TeacherSize:
        storage, adapter = self._storage(device, precision), self._opened.adapter
        as_stored = not self._is_reference and reads_stored_weights(device, storage)
        paths = CodePaths(reads_stored_weights=as_stored, reference=self._is_reference)
        return TeacherSize.of(self.source.meta_model(), storage, device, adapter.lora if adapter else Lora(), paths)

    def load(self, device: Device, precision: Precision) -> None:
        base = load_model(self.source, self._storage(device, precision), precision.may_upcast, self._is_reference)
        refuse_if_not_causal(self.source, base)
        self.network = self._opened.network(base)
        self.network.model.requires_grad_(False)

    @torch.no_grad()
    def lesson(self, units: Sequence[Unit], limits: Limits) -> "Lesson":
        """Read these units, in micro-batches of the student's size."""
        network, longest = self.network, max((len(row) for unit in units for row in unit), default=0)
        decoder, is_flat = network.model.get_decoder(), network.packing == "flat"
        shares = is_flat and not why_no_sharing(decoder, longest)
        packing = Packing(network.packing, shares, not is_flat or depends_on_length(decoder.config, longest))
        run_passes(network, recording := Recording(Pass.outputs), lay_out(units, packing, limits, network.device))
        if units and not torch.stack([x.isfinite().all() for x in recording.by_row.values()]).all():
            if upcast(network.model):
                return self.lesson(units, limits)
            raise TrainingError(f"The outputs of teacher '{self.name}' are not finite. In fp16, try --precision fp32.")
        return Lesson(network, recording.by_row)


@dataclass
class Lesson:
    """The loss of the rows that a teacher has read: their divergence from it, summed over their trained tokens."""

    teacher: Network
    # The teacher's outputs, by a row's `id`.
    taught: dict[int, Tensor]
    metrics: tuple[str, ...] = ()
    reads_logprobs: bool = False

    def loss(self, scores: Scores) -> LossSums:
        assert isinstance(scores, Pass), "each row is a unit of its own"
        return LossSums(*scores.divergence(self.teacher, self.taught))
