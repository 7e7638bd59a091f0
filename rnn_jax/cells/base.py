"""What the built-in cells share: parameters, and the products with them, forward and backward."""

import abc
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from rnn_jax.backend import compiled
from rnn_jax.cells.arrays import Params, along_rows, as_rows, sum_rows, take_rows, take_rows_backward
from rnn_jax.cells.bare import wrapped
from rnn_jax.cells.protocols import Cell, Shaped
from rnn_jax.errors import require_range
from rnn_jax.initializers import Constant, Initializer, Orthogonal, Uniform
from rnn_jax.trees import Tree, cast_inexact, is_array, is_inexact

# Recurrent dropout's mask travels among the parameters, so it passes through a subclass's `step` too.
RECURRENT_MASK = "recurrent_mask"

type Gradients = tuple[Params, Tree, Array | None]  # of the parameters, the state and the input; None for ids


class HiddenState(NamedTuple):
    """The state of a cell that has only its output. The bare array serves as well.

    Attributes:
        h: [*batch, H].
    """

    h: Array


@dataclass(frozen=True)
class Dropout:
    """Rates of dropout in one cell. Each mask is drawn once and serves every step of the sequence.

    Args:
        input: on x, for each row.
        recurrent: on h where it enters a product, for each row. The carried state is never scaled.
        weight: on the recurrent matrices, shared by the rows.
    """

    input: float = 0.0
    recurrent: float = 0.0
    weight: float = 0.0

    def __post_init__(self) -> None:
        for name, rate in vars(self).items():
            require_range(f"the {name} dropout rate", rate, 0, 1)


def checked(method: Callable) -> Callable:
    """For a method of (params, state, x): checks x, and gives it and the state the parameters' dtype.

    A bare array is taken as a `HiddenState`, and `step` then returns one too.
    """

    @functools.wraps(method)
    def wrapper(cell: BuiltInCell, params: Params, state: Tree, x: Array, *args: Tree, **named: Tree) -> Tree:
        is_bare = is_array(state)
        if is_bare or type(state) in (tuple, list):
            state = _named_state(cell, state)
        x, state = cast_inexact((jnp.asarray(x), state), params["w_x"].dtype)
        shape = (state[0] if (h := getattr(state, "h", None)) is None else h).shape
        x = cell.checked_input(params, x, shape[: len(shape) - len(cell.input_shape(1))])
        result = method(cell, params, state, x, *args, **named)
        return (result[0].h, result[1]) if is_bare and method.__name__ == "step" else result

    return wrapper


def _named_state(cell: BuiltInCell, given: Tree) -> Tree:
    like = jax.eval_shape(lambda: cell.initial_state(()))
    if type(state := wrapped(given, like)) is not type(like):
        raise TypeError(
            f"{type(cell).__name__}'s state must be {type(like).__name__}({', '.join(getattr(like, '_fields', ()))}), "
            f"as from initial_state; got {'one bare array' if is_array(given) else 'a plain tuple or list'}"
        )
    return state


@dataclass(frozen=True)
class BuiltInCell(Cell, Shaped):
    """A built-in cell. Its output is its state's `h`, if that has one.

    The parameters are `w_x` [inputs, gates * H], `w_h` [H, gates * H] if it has a recurrent matrix, and `b`
    [gates * H], with the gates side by side in the order of `gate_names`.

    Args:
        hidden_size: H, the number of units.
        bias: whether it has biases.
        input_init: draws each gate's input matrix.
        recurrent_init: draws each gate's recurrent matrix.
        bias_init: draws each gate's bias.
        dropout: its rates, which act when `unroll` has a key.
        repeat_when_masked: a masked step outputs what the last valid one did, as in Keras, and not zeros.
    """

    hidden_size: int
    _: KW_ONLY
    bias: bool = True
    input_init: Initializer = Uniform()
    recurrent_init: Initializer = Orthogonal()
    bias_init: Initializer = Constant(0.0)
    dropout: Dropout = Dropout()
    repeat_when_masked: bool = False

    gate_names: ClassVar[tuple[str, ...]]
    recurrent_names: ClassVar[tuple[str, ...]] = ("w_h",)  # the matrices that go through `recurrent`

    def __post_init__(self) -> None:
        require_range("hidden_size", self.hidden_size, 1)
        if not isinstance(self.dropout, Dropout):
            raise TypeError(f"dropout must be like rnn.Dropout(input=0.1, recurrent=0.2), got {self.dropout!r}")

    @abc.abstractmethod
    def step(self, params: Params, state: Tree, x: Array) -> tuple[Tree, Array]: ...

    @abc.abstractmethod
    def backward(self, params: Params, state: Tree, x: Array, after: Tree, d: Tree) -> Gradients:
        """From d = dL/d(after), for the step from `state` to `after`: dL/d(params), dL/d(state) and dL/dx.

        It may repeat any part of `step`: the engine sees that, and saves the values. A subclass gets `jax.vjp` instead.

        Args:
            params: its parameters, as from `init`.
            state: before the step.
            x: one step's input, [*batch, features].
            after: the state after it.
            d: as from `gradient_after`.
        """

    def gradient_after(self, d_state: Tree, dy: Array) -> Tree:
        """`backward`'s d, from the gradients of the new state and of the output.

        Args:
            d_state: like the state.
            dy: [*batch, H].
        """
        return d_state._replace(h=d_state.h + dy)

    @property
    def is_noisy(self) -> bool:
        """Whether its step draws from a key."""
        return False

    def product(self, v: Array, w: Array) -> Array:
        """v W. An integer stands for its one-hot vector.

        Args:
            v: `[*batch, m]`, or ids `[*batch]`.
            w: [m, n].
        """
        return v @ w if is_inexact(v) else take_rows(jnp.asarray(w), v)

    def product_backward(self, v: Array, w: Array, dz: Array) -> tuple[Array | None, Array]:
        """For z = v W:  dv = dz W^T;  dW = v^T dz.

        Args:
            v: `[*batch, m]`, or ids `[*batch]`, which have no gradient.
            w: [m, n].
            dz: dL/dz, [*batch, n].
        """
        if is_inexact(v):
            return dz @ w.T, as_rows(v).T @ as_rows(dz)
        return None, take_rows_backward(w, v, dz)

    def recurrent(self, params: Params, h: Array, name: str = "w_h") -> Array:
        """h W_h, with recurrent dropout on h.

        Args:
            params: its parameters, as from `init`.
            h: [*batch, H].
            name: the parameter's name.
        """
        return self.product(_dropped(params, h), params[name])

    def recurrent_backward(self, params: Params, h: Array, dz: Array, name: str = "w_h") -> tuple[Array, Array]:
        """For `recurrent`: dL/dh and dL/dW_h.

        Args:
            params: its parameters, as from `init`.
            h: [*batch, H].
            dz: dL/dz, [*batch, n].
            name: the parameter's name.
        """
        dh, dw = self.product_backward(_dropped(params, h), params[name], dz)
        assert dh is not None
        return _dropped(params, dh), dw

    def linear(self, params: Params, h: Array, x: Array) -> Array:
        """z = x W_x + h W_h, [*batch, gates * H].

        Args:
            params: its parameters, as from `init`.
            h: [*batch, H].
            x: one step's input, [*batch, features].
        """
        return self.product(x, params["w_x"]) + self.recurrent(params, h)

    def linear_backward(self, params: Params, h: Array, x: Array, dz: Array) -> tuple[Params, Array, Array | None]:
        """For `linear`: the gradients of the two matrices by name, dL/dh and dL/dx.

        Args:
            params: its parameters, as from `init`.
            h: [*batch, H].
            x: one step's input, [*batch, features].
            dz: dL/dz, [*batch, n].
        """
        dx, dw_x = self.product_backward(x, params["w_x"], dz)
        dh, dw_h = self.recurrent_backward(params, h, dz)
        return {"w_x": dw_x, "w_h": dw_h}, dh, dx

    def add_bias(self, z: Array, params: Params, name: str = "b") -> Array:
        """z + b, or z for a cell without biases.

        Args:
            z: [*batch, n].
            params: its parameters, as from `init`.
            name: the parameter's name.
        """
        return z + along_rows(params[name], z) if self.bias else z

    def bias_backward(self, **deltas: Array) -> Params:
        """dL/db, summed over the rows, by name.

        Args:
            **deltas: for each bias's name, dL/dz [*batch, n].
        """
        return {name: sum_rows(dz) for name, dz in deltas.items()} if self.bias else {}

    def input_shape(self, input_size: int) -> tuple[int, ...]:
        return (input_size,)

    def init(self, key: Array, input_size: int) -> Params:
        require_range("input_size", input_size, 1)
        input_key, recurrent_key, bias_key = jax.random.split(key, 3)
        params = {"w_x": self._per_gate(self.input_init, input_key, self._operand_size(input_size))}
        if self.recurrent_names:
            params["w_h"] = self._per_gate(self.recurrent_init, recurrent_key, self._operand_size(self.hidden_size))
        return params | ({"b": self._per_gate(self.bias_init, bias_key)} if self.bias else {})

    def initial_state(self, batch_shape: tuple[int, ...] = ()) -> Tree:
        return HiddenState(jnp.zeros((*batch_shape, *self.input_shape(self.hidden_size))))

    def input_size(self, params: Params) -> int:
        """The width of the input that these parameters take.

        Args:
            params: its parameters, as from `init`.
        """
        return params["w_x"].shape[0] // self._operand_size(1)

    def checked_input(self, params: Params, x: Array, leading: tuple[int, ...]) -> Array:
        """Internal. Integers are ids, unless they have the features' axis."""
        features = self.input_shape(self.input_size(params))
        x = x.astype(params["w_x"].dtype) if not is_inexact(x) and x.shape == (*leading, *features) else x
        expected = (*leading, *features) if is_inexact(x) or len(features) > 1 else leading
        if x.shape != expected:
            raise ValueError(
                f"{type(self).__name__} expected {x.dtype} inputs of shape {expected}, got shape {x.shape}: its "
                f"parameters take {features[-1]} features, and the state, mask or inputs give the "
                f"leading axes {leading}"
            )
        return x

    def gate_weights(self, params: Params) -> dict[str, Params]:
        """Each gate's share of the parameters: `cell.gate_weights(params)["forget"]["b"]`.

        Args:
            params: its parameters, as from `init`.
        """
        size = self.hidden_size
        packed = {name: params[name] for name in ("w_x", "w_h", "b") if name in params}
        return {
            gate: {name: v[..., k * size : (k + 1) * size] for name, v in packed.items() if v.shape[-1] > k * size}
            for k, gate in enumerate(self.gate_names)
        }

    def _per_gate(self, initializer: Initializer, key: Array, *rows: int) -> Array:
        return compiled(_side_by_side, initializer, len(self.gate_names), (*rows, self.hidden_size))(key)

    def _operand_size(self, size: int) -> int:
        """The rows of a matrix that multiplies `size` features."""
        return size


def is_built_in(layer: object) -> TypeGuard[BuiltInCell]:
    """Whether its hand-written backward step holds. A subclass may have changed any part of the step."""
    return isinstance(layer, BuiltInCell) and type(layer).__module__.startswith("rnn_jax.")


def _dropped(params: Params, h: Array) -> Array:
    return h * params[RECURRENT_MASK] if RECURRENT_MASK in params else h


def _side_by_side(initializer: Initializer, count: int, shape: tuple[int, ...], key: Array) -> Array:
    # One at a time, also under `vmap`, for the reason given in `Orthogonal`.
    draw = sequential_vmap(lambda k: initializer(k, shape, jnp.result_type(float)))
    blocks = jax.lax.map(draw, jax.random.split(key, count))
    return jnp.concatenate(list(blocks), axis=-1)
