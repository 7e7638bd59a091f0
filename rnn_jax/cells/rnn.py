"""The plain (Elman) RNN."""

from dataclasses import dataclass

from jax import Array

from rnn_jax.cells.activations import Activation, activate, activate_backward, as_gate, check_activation
from rnn_jax.cells.arrays import Params
from rnn_jax.cells.base import BuiltInCell, Gradients, HiddenState, checked
from rnn_jax.cells.protocols import Gated, Recurrent


@dataclass(frozen=True)
class RNN(BuiltInCell, Gated, Recurrent):
    """The plain RNN: h' = act(x W_x + h W_h + b).

    Args:
        activation: `"tanh"`, `"relu"`, or `"leaky_relu"` with a slope of 0.01.
    """

    activation: Activation = "tanh"

    gate_names = ("hidden",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)

    @checked
    def step(self, params: Params, state: HiddenState, x: Array) -> tuple[HiddenState, Array]:
        h = activate(self.activation, self.add_bias(self.linear(params, state.h, x), params))
        return HiddenState(h), h

    def backward(self, params: Params, state: HiddenState, x: Array, after: HiddenState, d: HiddenState) -> Gradients:
        dz = activate_backward(self.activation, after.h, d.h)
        d_params, dh, dx = self.linear_backward(params, state.h, x, dz)
        return d_params | self.bias_backward(b=dz), HiddenState(dh), dx

    def gates(self, params: Params, state: HiddenState, x: Array) -> dict[str, Array]:
        return as_gate(self.activation, self.step(params, state, x)[1])

    def recurrent_matrix(self, params: Params) -> Array:
        return params["w_h"]
