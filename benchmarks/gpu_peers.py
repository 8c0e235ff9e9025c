"""The process in which a peer runs the GPU race: `peft`, `liger` or `unsloth`.

All three train in one plain loop, which spares them a trainer's metrics and its waits for the device.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks import peer_models
from benchmarks.gpu_heat import ALPHA, IGNORED, LR, RANK, Heat, Row, Step, free_memory, serve, set_start
from benchmarks.task import Setting
from benchmarks.turns import Turns

_PACKAGES = {"peft": ["peft"], "liger": ["peft", "liger_kernel"], "unsloth": ["peft", "unsloth", "unsloth_zoo"]}
_LEAST_CONTEXT = 2048
_UNSLOTH_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _peft_model(heat: Heat) -> Any:
    from peft import LoraConfig, get_peft_model

    base = peer_models.transformers_base(heat.model, heat.device, heat.precision, heat.quantize)
    if heat.setting.checkpointing:
        # transformers is renaming this method.
        enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    method = {"use_dora": heat.method == "dora", "lora_dropout": heat.dropout, "target_modules": heat.target_modules}
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, **method))
    if heat.setting.compile:
        for layer in base.get_decoder().layers:
            layer.compile(dynamic=True)
    return model.train()


def _liger_model(heat: Heat) -> Any:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    model = _peft_model(heat)
    # What the Trainer's use_liger_kernel does: its norms, RoPE, SwiGLU and fused linear cross-entropy.
    _apply_liger_kernel_to_instance(model=model.get_base_model())
    return model


def _unsloth_model(heat: Heat) -> Any:
    targets = _UNSLOTH_TARGETS if heat.targets == "all-linear" else heat.target_modules
    lora = {"r": RANK, "lora_alpha": ALPHA, "lora_dropout": heat.dropout, "use_dora": heat.method == "dora"}
    loading = heat.model, heat.precision, heat.quantize, heat.setting, _context(heat)
    model, _ = peer_models.unsloth_model(*loading, lora | {"target_modules": targets})
    if heat.device != "cpu":
        from unsloth.utils.packing import mark_allow_overlength

        # As its trainer does for padding-free batches, which would otherwise be cut to one row's length.
        mark_allow_overlength(model)
    return model.train()


def _context(heat: Heat) -> int:
    return max(_LEAST_CONTEXT, *(len(ids) for rows in heat.step_rows() for ids, _ in rows))


_LOADERS: dict[str, Callable[[Heat], Any]] = {"peft": _peft_model, "liger": _liger_model, "unsloth": _unsloth_model}


class Peer:
    """Keeps its model from heat to heat, and puts the adapter back to its start."""

    def __init__(self, name: str) -> None:
        self.name, self._loaded_for = name, None

    def prepare(self, heat: Heat) -> tuple[Step, str]:
        # A loaded model depends on neither the micro-batches nor autocast.
        wanted = heat.model, _context(heat), replace(heat.setting, rows=1, padding_free=False, autocast=False)
        if wanted != self._loaded_for:
            self._loaded_for = self._model = self._start = None
            free_memory()
            self._model = _LOADERS[self.name](heat)
            set_start(self._model)
            self._start = {x: x.detach().to("cpu", copy=True) for x in self._model.parameters() if x.requires_grad}
            self._loaded_for = wanted
        for parameter, value in self._start.items():
            parameter.grad = None
            parameter.detach().copy_(value)
        for module in self._model.modules():
            # Under autocast, PEFT would cast each adapter's input to fp32 only for the matmul to cast it back.
            if self.name != "unsloth" and hasattr(module, "cast_input_dtype_enabled"):
                module.cast_input_dtype_enabled = not heat.setting.autocast
        # cuDNN's attention makes a plan for each new length, which takes longer than a step. Unsloth sees to that.
        torch.backends.cuda.enable_cudnn_sdp(self.name == "unsloth" or not heat.is_chat)
        return self._loop(heat), str(heat.setting)

    def _loop(self, heat: Heat) -> Step:
        model, parameters, setting, device = self._model, list(self._start), heat.setting, torch.device(heat.device)
        optimizer = torch.optim.AdamW(parameters, lr=LR, weight_decay=0.0, fused=True)
        scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=heat.precision == "fp16")
        if scaler.is_enabled():
            # Unsloth's loss reads its scale here.
            model.get_base_model().accelerator_scaler = scaler
        dtype = peer_models.DTYPES[heat.precision] if setting.autocast else None
        # Collated beforehand, as a data loader's workers would have them.
        steps = [
            [self._collate(rows[at : at + setting.rows], setting) for at in range(0, len(rows), setting.rows)]
            for rows in heat.step_rows()
        ]
        label_counts = [sum(int((batch["labels"] != IGNORED).sum()) for batch in batches) for batches in steps]

        def step(index: int) -> tuple[Tensor, Tensor]:
            total = torch.zeros((), device=device)
            for batch in steps[index]:
                # The lengths of joined rows stay on the host, where Unsloth reads them.
                inputs = batch | {key: x.to(device, non_blocking=True) for key, x in batch.items() if x.ndim == 2}
                with torch.autocast(device.type, dtype, enabled=setting.autocast):
                    loss = model(**inputs, use_cache=False, num_items_in_batch=label_counts[index]).loss
                scaler.scale(loss).backward()
                total += loss.detach()
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return total, norm

        return step

    def _collate(self, rows: list[Row], setting: Setting) -> dict[str, Tensor]:
        ids, labels = ([torch.tensor(row[part]) for row in rows] for part in (0, 1))
        if not setting.padding_free:
            # No token sees the padding on its right, so the fastest attention kernels can run, which take no mask.
            return {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, IGNORED)}
        joined = {"input_ids": ids, "labels": labels, "position_ids": [torch.arange(len(row)) for row in ids]}
        batch = {key: torch.cat(parts)[None] for key, parts in joined.items()}
        if self.name == "unsloth":
            batch["packed_seq_lengths"] = torch.tensor([len(row) for row in ids], dtype=torch.int32)
        return batch


if __name__ == "__main__":
    turns, (name, device, folder) = Turns(), sys.argv[1:]
    if name == "unsloth":
        peer_models.import_unsloth(device, Setting(), Path(folder))
    serve(turns, _PACKAGES[name], Peer(name).prepare)
