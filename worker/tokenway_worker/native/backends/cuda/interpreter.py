"""Making Triton's CPU interpreter sum a product as a card does."""

from typing import Any

import numpy as np
from triton.runtime import interpreter


def use_ordered_dot() -> None:
    """The interpreter calls BLAS, whose order of summation depends on a row's place in the tile."""

    def create_dot(_builder: Any, a: Any, b: Any, total: Any, *_precision: Any) -> Any:
        left, right = (np.ascontiguousarray(x, np.float32) for x in (a.data.T, b.data))
        products = left[:, :, None] * right[:, None, :]
        return interpreter.TensorHandle(total.data + products.sum(0), total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_dot
