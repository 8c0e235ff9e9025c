"""What transformers, PEFT and bitsandbytes would learn, running each row alone. Uses no code of anytune's."""

import re

import torch
import torch.nn.functional as F
from bitsandbytes import functional
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D


def base_model(folder, dtype=torch.float32, nf4=False):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    if nf4:
        for weight in decoder_weights(model):
            weight.copy_(through_nf4(weight))
    return model


def decoder_weights(model):
    """The decoder's linear weights as [out, in], less the routers', and each stack of experts as stored."""
    for name, module in model.get_decoder().named_modules():
        if isinstance(module, (torch.nn.Linear, Conv1D)) and not re.search(r"\.(gate|router)(\.|$)", name):
            yield module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        elif name.endswith(".experts"):
            yield from (x.data.flatten(0, 1) for x in module.parameters(recurse=False) if x.ndim == 3)


def bitsandbytes_nf4(weight):
    """bitsandbytes' bytes and state, with the scales coded by its portable kernel.

    Its C kernel for CPUs finds a scale's code in a coarse table, and now and then picks the neighbour.
    """
    packed, state = functional.quantize_4bit(weight.contiguous(), blocksize=64, quant_type="nf4")
    offset, code = state.absmax.mean(), functional.create_dynamic_map()
    # A back end that has no kernel of its own gets the portable one.
    portable = torch.library.get_kernel("bitsandbytes::quantize_blockwise", "Lazy")
    scales, group_scales = portable.call_boxed(
        torch.DispatchKeySet(torch.DispatchKey.CPU), state.absmax - offset, code, 256
    )
    nested = functional.QuantState(group_scales, code=code, blocksize=256, dtype=torch.float32)
    return packed, functional.QuantState(scales, state.shape, state.code, 64, "nf4", state.dtype, offset, nested)


def through_nf4(weight):
    return functional.dequantize_4bit(*bitsandbytes_nf4(weight.float())).view(weight.shape)


def save_adapter(model_folder, folder, target_modules="all-linear", r=4, lora_alpha=8, **options):
    """A PEFT adapter whose B is not zero, so that A has a gradient from the first step. All else has moved too."""
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=target_modules, r=r, lora_alpha=lora_alpha, **options)
    torch.manual_seed(1)
    model = get_peft_model(base_model(model_folder), config)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name or ".lora_embedding_A." in name:
            torch.nn.init.normal_(parameter, std=0.05)
        elif parameter.requires_grad and not re.search(r"\.(lora_A|lora_embedding_B|token_adapter)\.", name):
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
    model.save_pretrained(folder)
    return folder


def adapted_model(model_folder, adapter_folder, dtype=torch.float32, nf4=False):
    return PeftModel.from_pretrained(base_model(model_folder, dtype, nf4), adapter_folder, is_trainable=True).eval()


def trainable(model):
    """The trainable parameters, by the names that the modules have without PEFT."""
    wrappers = r"^base_model\.model\.|\.base_layer|\.modules_to_save|(?<=magnitude_vector)\.default\.weight|\.default"
    return {
        re.sub(wrappers, "", _with_parameter(model, name)): x for name, x in model.named_parameters() if x.requires_grad
    }


def _with_parameter(model, name):
    """The name of an adapter's matrix; that of a bare parameter's adapter includes the parameter's name."""
    layer = model.get_submodule(name.rpartition(".lora_")[0])
    return re.sub(r"weight$", layer.parameter_name, name) if hasattr(layer, "parameter_name") else name


def laid_out_as(own, tensor):
    """One of anytune's tensors in the layout of PEFT's `own`, which is flat for a stack of experts."""
    if tensor.ndim == own.ndim:
        return tensor
    is_a = own.shape == (tensor.shape[0] * tensor.shape[1], tensor.shape[2])
    return tensor.flatten(0, 1) if is_a else tensor.permute(1, 2, 0).flatten(1)


def mean_loss(model, examples):
    total = 0
    for example in examples:
        # Dynamic RoPE remembers the longest row that it has seen; a short row makes it forget.
        with torch.no_grad():
            if "dynamic" in str(getattr(model.config, "rope_parameters", "")):
                model(input_ids=torch.tensor([[0]]))
        logits = model(input_ids=torch.tensor([example.input_ids])).logits[0]
        total = total + F.cross_entropy(logits[:-1].float(), torch.tensor(example.labels[1:]), reduction="sum")
    return total / sum(label != -100 for example in examples for label in example.labels[1:])


def textbook_attention(q, k, v, lengths, scale, window=None, cap=None, key_lengths=None):
    """With `key_lengths`, a row's queries are its last tokens, as in flash attention."""
    sizes = [torch.tensor(x) for x in (lengths, key_lengths or lengths)]
    query_row, key_row = (torch.arange(len(lengths)).repeat_interleave(x) for x in sizes)
    own_key = torch.arange(len(q)) + (sizes[1] - sizes[0]).cumsum(0)[query_row]
    distance = own_key[:, None] - torch.arange(len(k))
    sees = (query_row[:, None] == key_row) & (distance >= 0) & (distance < (window or len(k)))
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    scores = torch.tanh(scores / cap) * cap if cap else scores
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), v).to(q.dtype)


def set_checkpointing(model, on, **options):
    """Switch activation checkpointing, by whichever name this transformers has for it."""
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if on:
        getattr(model, f"{name}_checkpointing_enable")(options or None)
    else:
        getattr(model, f"{name}_checkpointing_disable")()
