"""The operations that an encoder is written in. The rules of `ops.py` hold for them too.

`backends/reference/encoder.py` is their exact meaning.
"""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from tokenway_worker.native.models.encoder_spec import EncoderSpec
from tokenway_worker.native.models.ops import Matrix, Rows, Vector
from tokenway_worker.native.weights.linear import LinearWeights

Result_co = TypeVar("Result_co", covariant=True)


@dataclass(frozen=True)
class EncoderLayout:
    """An encoder, and the sizes that a backend prepares for."""

    spec: EncoderSpec
    dtype: torch.dtype
    max_length: int
    """The most tokens of one input."""
    max_tokens: int
    """The most tokens of one step. It is at least `max_length`."""


@dataclass(frozen=True)
class Embeddings(Generic[Vector]):
    words: Vector
    """[token, hidden_size], from `pack_table`."""
    positions: Vector
    """[position, hidden_size]"""
    token_types: Vector
    """[token type, hidden_size]"""


@dataclass(frozen=True)
class LayerNorm(Generic[Vector]):
    weight: Vector
    bias: Vector


class EncoderOps(Protocol[Rows, Matrix, Vector]):
    def pack_vector(self, values: Tensor) -> Vector:
        """Copy float32 values of any shape, without rounding them."""

    def pack_table(self, rows: Tensor) -> Vector:
        """Copy rows that are only looked up, rounded to the model's dtype."""

    def pack_matrix(self, weights: LinearWeights) -> Matrix:
        """Copy a matrix and its bias, rounded to the model's dtype."""

    def embed_inputs(self, tables: Embeddings[Vector]) -> Rows:
        """words[token] + token_types[type] + positions[position]"""

    def layer_norm(self, x: Rows, norm: LayerNorm[Vector]) -> Rows:
        """(x - mean(x)) / sqrt(variance(x) + the model's norm_epsilon) * weight + bias

        May overwrite `x`.
        """

    def linear(self, x: Rows, matrix: Matrix) -> Rows:
        """x @ matrix.T + its bias"""

    def gelu_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """y * (1 + erf(y / sqrt(2))) / 2, where y is `linear`."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, scale: float) -> Rows:
        """residual + `linear` * scale. May overwrite `residual`, which is never `x`."""

    def bidirectional_attention(self, qkv: Rows) -> Rows:
        """Each row attends to all rows of its own input, with the scale 1 / sqrt(head_dim).

        A row of `qkv` holds the queries of all heads, then the keys, and then the values.
        """


class EncoderModel(Protocol[Result_co]):
    """A chain of operations. A backend may run it at every step, or record it once."""

    def hidden_states(self) -> Result_co:
        """The last layer's result for each row of the step. It ends in `layer_norm`."""


class EncoderBuilder(Protocol):
    def __call__(self, ops: EncoderOps[Rows, Matrix, Vector], /) -> EncoderModel[Rows]:
        """Pack an encoder's weights for `ops`."""
