"""The C matmuls, whose results are in fp32. Functions here write the structs of `product.h`, and `run` hands them over.

A step makes thousands of these calls, so parts of tensors are found from addresses and not as views. Nothing here
checks a shape. No size is 0, and the rows of every result, addend and adapter's `low` are dense.
"""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.kernels.cpu.library import built_kernels, run_kernel

# The highest rank of an adapter whose update `matmul` can add in the same pass.
MAX_RANK = 64
# How the C code numbers the formats of a stored weight.
DENSE_KINDS, _NF4, _INT8 = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}, 3, 4
_NF4_GROUP, BLOCK_DEPTH, WIDEST_PANEL = 256, 576, 64
_PRODUCT = struct.Struct("10q 8qfq 6q2f 2q 8x")
_OUTER_PRODUCT = struct.Struct("10qf0q")

# A matrix of floats whose rows or columns are dense, or a quantised weight of `ops/quantized.py`.
Stored = Any
UpdateFields = tuple[int | float, ...]
NO_UPDATE: UpdateFields = (0, 0, 0, 0, 0, 0, 0.0)

# The int16 tables of the weights in each storage, which die with it. The kernel notices when a weight has changed.
_tables: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], Tensor]] = weakref.WeakKeyDictionary()


def call(name: str, structs: bytes, count: int) -> None:
    function = getattr(built_kernels(torch.float32), name)
    if function.argtypes is None:
        function.restype, function.errcheck = ctypes.c_int64, _check_memory
        function.argtypes = [ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64]
    run_kernel(function, torch.get_num_threads(), structs, count)


def _check_memory(result: int, *_: object) -> None:
    if not result:
        raise MemoryError("no memory is left for a matmul's work space")


def run(products: bytes, outer_products: bytes = b"") -> None:
    """Run the products in turn, and then the outer products. The caller keeps their tensors alive until then."""
    if products:
        call("matmul", products, len(products) // _PRODUCT.size)
    if outer_products:
        call("outer_products", outer_products, len(outer_products) // _OUTER_PRODUCT.size)


def stored_matrix(weight: Stored, transposed: bool) -> tuple[int | float, ...]:
    """The `stored_matrix` of a weight or its transpose. A stack of dense weights gives that of its first."""
    if isinstance(weight, Tensor):
        *_, row, column = weight.stride()
        layout = (row, transposed) if column == 1 else (column, not transposed)
        return DENSE_KINDS[weight.dtype], *layout, weight.data_ptr(), 0, 0, 0, 0, 0.0, 0
    packed, *more = weight.kernel_arguments()
    if packed.dtype == torch.int8:
        return _INT8, weight.shape[1], transposed, packed.data_ptr(), more[0].data_ptr(), 0, 0, 0, 0.0, 0
    codes, scales, scale_codes, groups, offset, block = more
    tables = scales.data_ptr(), codes.data_ptr(), scale_codes.data_ptr(), 0 if groups is None else groups.data_ptr()
    return _NF4, weight.shape[1], transposed, packed.data_ptr(), *tables, offset, block


def update_fields(low: Tensor, up: Tensor, scale: float) -> UpdateFields:
    """The update `scale * low @ up`, where `up` may be a stack."""
    *_, row, column = up.stride()
    layout = (row, False) if column == 1 else (column, True)
    return low.data_ptr(), up.data_ptr(), low.stride(0), up.shape[-2], *layout, scale


def table_size(k: int, widths: Sequence[int]) -> int:
    """The floats in one of `int16.h`'s tables."""
    return 4 + 2 * (k + -k % 32) + (1 - -k // BLOCK_DEPTH) * sum(n + -n % WIDEST_PANEL for n in widths)


def int16_table(weight: Stored, transposed: bool, k: int, widths: Sequence[int], count: int = 1) -> Tensor:
    """`count` of `int16.h`'s tables, for a group of weights that starts with this one."""
    values = weight if isinstance(weight, Tensor) else weight.packed
    if (own := _tables.get(storage := values.untyped_storage())) is None:
        own = _tables[storage] = {}
    key = values.storage_offset(), values.stride(-1), transposed, count, k, *widths
    if (table := own.get(key)) is None:
        table = own[key] = torch.zeros(count, table_size(k, widths), dtype=torch.float32, device="cpu")
    return table


def matmul(
    out: Tensor,
    a: Tensor,
    weights: Sequence[Stored],
    transposed: bool,
    onto: Tensor | None,
    updates: Sequence[UpdateFields],
    alpha: float = 1.0,
    int16: bool = False,
) -> bytes:
    """`out = onto + alpha * (a @ b + updates)`, where `b` is the weights one above another, or the transpose of that.

    `onto` is a bias, a matrix or None. In int16 it is not `out`, and the rows of `a` are dense. Each weight has an
    update, which is as wide as that weight's part of `out`.
    """
    to, to_row, source, (m, k), (a_row, a_column) = out.data_ptr(), out.stride(0), a.data_ptr(), a.shape, a.stride()
    addend, addend_row = (0, 0) if onto is None else (onto.data_ptr(), onto.stride(0) if onto.ndim == 2 else 0)
    heights, n, structs = [weight.shape[0] for weight in weights], out.shape[1], b""
    for weight, height, update in zip(weights, heights, updates, strict=True):
        # Side by side, the products are one group, and `a` is quantised once for all.
        n, k, widths = (height, k, heights) if transposed else (n, height, (n,))
        leads = not (transposed and structs)
        table = int16_table(weight, transposed, k, widths).data_ptr() if int16 and leads else 0
        operands = to, addend, source, to_row, addend_row, a_row, a_column, m, n, k
        structs += _PRODUCT.pack(*operands, *stored_matrix(weight, transposed), *update, alpha, len(widths), table)
        if transposed:
            to, addend = to + 4 * n, addend and addend + 4 * n
        else:
            source, addend, addend_row = source + 4 * k * a_column, to, to_row
    return structs


def adapter_grads(
    low_grad: Tensor,
    a_grads: Sequence[Tensor],
    b_grads: Sequence[Tensor],
    grad: Tensor,
    x: Tensor,
    low: Tensor,
    adapters: Sequence[tuple[Tensor, int, float]],
) -> tuple[bytes, bytes]:
    """The products and outer products that fill the contiguous gradients of `low`, and of each A and B.

    Each adapter is its B, its first column of `grad`, and its scale. The rows of every input are dense.
    """
    (m, ranks), k, x_row, grad_row, low_row = low.shape, x.shape[1], x.stride(0), grad.stride(0), low.stride(0)
    to, thin, products, sums = low_grad.data_ptr(), low.data_ptr(), b"", b""
    for (b, start, scale), a_grad, b_grad in zip(adapters, a_grads, b_grads, strict=True):
        (n, rank), wide = b.shape, grad.data_ptr() + 4 * start
        operands = to, 0, wide, ranks, 0, grad_row, 1, m, rank, n
        products += _PRODUCT.pack(*operands, *stored_matrix(b, False), *NO_UPDATE, scale, 1, 0)
        sums += _OUTER_PRODUCT.pack(a_grad.data_ptr(), to, x.data_ptr(), k, 1, ranks, x_row, m, rank, k, 1.0)
        sums += _OUTER_PRODUCT.pack(b_grad.data_ptr(), thin, wide, 1, rank, low_row, grad_row, m, rank, n, scale)
        to, thin = to + 4 * rank, thin + 4 * rank
    return products, sums


def grouped_matmul(
    out: Tensor,
    a: Tensor,
    ends: Tensor,
    b: Stored,
    transposed: bool,
    bias: Tensor | None,
    update: tuple[Tensor, Tensor] | None,
    int16: bool = False,
) -> None:
    """Multiply sorted rows by their own experts' matrices, or by their transposes.

    `b` is a contiguous stack of floats, or a quantised stack in which each expert has whole blocks.
    """
    (m, n), k, a = out.shape, a.shape[1], a.contiguous()
    kind, _, _, *data = stored_matrix(b, transposed)
    # Experts that begin inside a group of NF4 scales need work space for those scales in fp32.
    shares_groups = kind == _NF4 and b.group_scales is not None and n * k % (b.block * _NF4_GROUP)
    scratch = out.new_empty(len(b.scales)) if shares_groups else None
    thin = NO_UPDATE
    if update:
        low, up = update[0].contiguous(), update[1]
        up = up if up.mT.is_contiguous() else up.contiguous()
        thin = update_fields(low, up, 1.0)
    bias = None if bias is None else bias.contiguous()
    tables = int16_table(b, transposed, k, (n,), len(ends)) if int16 else None
    operands = out.data_ptr(), address(bias), a.data_ptr(), n, 0, k, 1, m, n, k
    whole = _PRODUCT.pack(*operands, kind, k if transposed else n, transposed, *data, *thin, 1.0, 1, address(tables))
    more = struct.pack("3q", ends.data_ptr(), 0 if tables is None else 4 * tables.shape[1], address(scratch))
    call("grouped_matmul", whole + more, len(ends))


def grouped_outer(out: Tensor, a: Tensor, b: Tensor, ends: Tensor) -> None:
    """`out[expert] = a.T @ b` over each expert's rows."""
    (_, rank, n), a, b = out.shape, a.contiguous(), b.contiguous()
    whole = _OUTER_PRODUCT.pack(out.data_ptr(), a.data_ptr(), b.data_ptr(), n, 1, rank, n, len(a), rank, n, 1.0)
    call("grouped_outer", whole + struct.pack("q", ends.data_ptr()), len(ends))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
