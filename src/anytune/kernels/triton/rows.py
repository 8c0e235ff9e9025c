"""Device code that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def load_row(row_ptr: tl.tensor, columns: tl.tensor, stride: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Columns of one strided row in fp32, with zeros past its end."""
    return tl.load(row_ptr + columns.to(tl.int64) * stride, mask=columns < width, other=0.0).to(tl.float32)
