import torch

from tests import oracle
from tests.tiny import VOCABULARY, relative_error

# Relative error of a gradient against fp32: some roundings of each dtype.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}


def token_ids(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def batch(lengths=(19, 7, 12), side="right"):
    """Padded rows whose first two tokens are not targets."""
    ids, columns = token_ids(len(lengths), max(lengths)), torch.arange(max(lengths))
    offsets = torch.tensor([max(lengths) - n if side == "left" else 0 for n in lengths])[:, None]
    mask = (columns >= offsets) & (columns < offsets + torch.tensor(lengths)[:, None])
    labels = ids.masked_fill(~mask | (columns < offsets + 2), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def on(device, arguments):
    return {name: value.to(device) for name, value in arguments.items()}


def gradients(model):
    return {name: parameter.grad for name, parameter in oracle.trainable(model).items()}


def assert_same_gradients(model, expected, tolerance=1e-4, factor=1):
    actual, expected = gradients(model), expected if isinstance(expected, dict) else gradients(expected)
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(grad, expected[name] * factor) for name, grad in actual.items()}
    assert all(error <= tolerance for error in errors.values()), errors
    return max(errors.values())
