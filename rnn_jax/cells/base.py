"""What the built-in cells share: parameters, and a step split into the parts that the engine can move."""

import abc
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from rnn_jax.backend import compiled
from rnn_jax.cells.ops import Ops, Params, along_rows
from rnn_jax.errors import require_range
from rnn_jax.initializers import Constant, Initializer, Orthogonal, Uniform
from rnn_jax.trees import cast_floats, is_float

Deltas: TypeAlias = dict[str, Array]
# A parameter's gradient is the sum over steps and rows of left^T delta; without a left side, of delta.
# A parameter that is narrower than its delta takes the last columns.
Terms: TypeAlias = dict[str, tuple[Array | None, Array]]


class HiddenState(NamedTuple):
    h: Array


@dataclass(frozen=True)
class Dropout:
    """Rates of dropout in one cell. Each mask is drawn once and serves every step of the sequence."""

    input: float = 0.0  # on x, for each row
    recurrent: float = 0.0  # on h where it enters a product, for each row; the carried state is never scaled
    weight: float = 0.0  # on the recurrent matrices, shared by the rows

    def __post_init__(self) -> None:
        for name, rate in vars(self).items():
            require_range(f"the {name} dropout rate", rate, 0, 1)


@dataclass(frozen=True)
class SplitCell(abc.ABC):
    """A built-in cell. Its output is its state's `h`.

    The parameters are `w_x` [inputs, gates * H], `w_h` [H, gates * H] and `b` [gates * H], with the gates side by
    side in the order of `gate_names`.
    """

    hidden_size: int
    _: KW_ONLY
    bias: bool = True
    input_init: Initializer = Uniform()
    recurrent_init: Initializer = Orthogonal()
    bias_init: Initializer = Constant(0.0)
    dropout: Dropout = Dropout()

    gate_names: ClassVar[tuple[str, ...]]
    recurrent_names: ClassVar[tuple[str, ...]] = ("w_h",)  # the matrices that go through `Ops.dot`

    def __post_init__(self) -> None:
        require_range("hidden_size", self.hidden_size, 1)
        if not isinstance(self.dropout, Dropout):
            raise TypeError(f"dropout must be like rnn.Dropout(input=0.1, recurrent=0.2), got {self.dropout!r}")

    @abc.abstractmethod
    def forward(self, params: Params, state: Any, u: Array, ops: Ops) -> tuple[Any, Any]:
        """The recurrent part, given u = x W_x: the next state, and what `backward` needs besides h."""

    @abc.abstractmethod
    def backward(self, params: Params, h_prev: Array, h: Array, saved: Any, d: Any, ops: Ops) -> tuple[Any, Deltas]:
        """From dL/d(next state): dL/d(previous state) and the step's deltas, with dL/du under "u"."""

    def gradient_terms(self, h_prev: Array, saved: Any, deltas: Deltas) -> Terms:
        """The factors of each gradient but W_x's, for many steps at once."""
        return {"w_h": (h_prev, deltas["u"]), "b": (None, deltas["u"])}

    def operand(self, v: Array) -> Array:
        """The linear map that a vector passes before a product; a convolution gathers its patches here."""
        return v

    def operand_transposed(self, d: Array) -> Array:
        return d

    def input_shape(self, input_size: int) -> tuple[int, ...]:
        """The shape of one row's input at one step."""
        return (input_size,)

    def init(self, key: Array, input_size: int) -> Params:
        require_range("input_size", input_size, 1)
        input_key, recurrent_key, bias_key = jax.random.split(key, 3)
        params = {
            "w_x": self._per_gate(self.input_init, input_key, self._operand_size(input_size)),
            "w_h": self._per_gate(self.recurrent_init, recurrent_key, self._operand_size(self.hidden_size)),
        }
        return params | ({"b": self._per_gate(self.bias_init, bias_key)} if self.bias else {})

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> Any:
        return HiddenState(jnp.zeros((*batch_shape, *self.input_shape(self.hidden_size))))

    def step(self, params: Params, state: Any, x: Array) -> tuple[Any, Array]:
        state, _ = self.plain_forward(params, state, x)
        return state, state.h

    def plain_forward(self, params: Params, state: Any, x: Array) -> tuple[Any, Any]:
        x, state = cast_floats((jnp.asarray(x), state), params["w_x"].dtype)
        self.check_input(params, x, state.h.shape[: state.h.ndim - len(self.input_shape(1))])
        ops = Ops(self, params)
        return self.forward(params, state, ops.project(x), ops)

    def check_input(self, params: Params, x: Array, leading: tuple[int, ...]) -> None:
        features = self.input_shape(params["w_x"].shape[0] // self._operand_size(1))
        expected = (*leading, *features) if is_float(x) or len(features) > 1 else leading
        if x.shape != expected:
            raise ValueError(
                f"{type(self).__name__} expected {x.dtype} inputs of shape {expected}, got shape {x.shape}: its "
                f"parameters take {features[-1]} features, and the state, mask or inputs give the "
                f"leading axes {leading}"
            )

    def gate_weights(self, params: Params) -> dict[str, Params]:
        """Each gate's share of the parameters: `cell.gate_weights(params)["forget"]["b"]`."""
        size = self.hidden_size
        packed = {name: params[name] for name in ("w_x", "w_h", "b") if name in params}
        return {
            gate: {name: v[..., k * size : (k + 1) * size] for name, v in packed.items() if v.shape[-1] > k * size}
            for k, gate in enumerate(self.gate_names)
        }

    def add_bias(self, z: Array, params: Params, name: str = "b") -> Array:
        return z + along_rows(params[name], z) if self.bias else z

    def _per_gate(self, initializer: Initializer, key: Array, *rows: int) -> Array:
        return compiled(_side_by_side, initializer, len(self.gate_names), (*rows, self.hidden_size))(key)

    def _operand_size(self, size: int) -> int:
        """The rows of a matrix that multiplies `size` features."""
        return size


def _side_by_side(initializer: Initializer, count: int, shape: tuple[int, ...], key: Array) -> Array:
    # Not vmap: two batched QR factorisations at once can deadlock XLA's thread pool on a small CPU.
    blocks = jax.lax.map(lambda k: initializer(k, shape, jnp.result_type(float)), jax.random.split(key, count))
    return jnp.concatenate(list(blocks), axis=-1)
