"""PyTorch's nn.RNN, nn.LSTM and nn.GRU, which pack their gates in our order, and the layers around them."""

import warnings
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from rnn_jax.bptt.protocols import Layer
from rnn_jax.bptt.unroll import unroll
from rnn_jax.cells.base import BuiltInCell, Dropout
from rnn_jax.cells.gru import GRU
from rnn_jax.cells.lstm import LSTM
from rnn_jax.cells.rnn import RNN
from rnn_jax.interop.packing import pack, refuse, warn_of_layout
from rnn_jax.layers.bidirectional import Bidirectional
from rnn_jax.layers.pointwise import Embedding, Linear
from rnn_jax.layers.stack import Stack
from rnn_jax.trees import Tree

if TYPE_CHECKING:
    import torch

# An alias is evaluated late, so a signature can be inspected without PyTorch.
type TorchModule = torch.nn.Module
type TorchModules = TorchModule | list[TorchModules] | tuple[TorchModules, ...]

CELLS: dict[str, type[BuiltInCell]] = {"RNN": RNN, "LSTM": LSTM, "GRU": GRU}
DIRECTIONS = ("", "_reverse")


def from_torch(module: TorchModules) -> tuple[Layer, Tree]:
    """The layer that computes the same as a PyTorch module, with a copy of its weights.

    Args:
        module: a `torch.nn.RNN`, `LSTM`, `GRU`, `Embedding` or `Linear`, or a list of them in the order in which they
            are called, such as `[model.embedding, model.lstm, model.head]`.

    Returns:
        The layer, which takes [time, batch, ...], and its parameters. A recurrent module gives a `Stack` of its layers,
            and a list gives a `Stack` of its members.
    """
    members = _flattened(module)
    imported = _import(module)
    weights = [weight for member in members for weight in member.parameters()]
    if len({weight.data_ptr() for weight in weights}) < len(weights):
        raise ValueError(
            "these PyTorch layers share a weight, and would come apart in training. To let them, import "
            "[copy.deepcopy(layer) for layer in layers]; for a tied model, see rnn.LanguageModel(tied=True)"
        )
    if len({weight.requires_grad for weight in weights}) > 1:
        warnings.warn(
            "requires_grad is not imported: freeze those weights with optax.selective_transform", stacklevel=2
        )
    if any(getattr(member, "batch_first", False) for member in members):
        warn_of_layout("PyTorch")
    return imported


def _flattened(module: TorchModules) -> list[TorchModule]:
    return [leaf for member in module for leaf in _flattened(member)] if isinstance(module, list | tuple) else [module]


def _import(module: TorchModules) -> tuple[Layer, Tree]:
    import torch

    if isinstance(module, list | tuple):
        layers, params = zip(*map(_import, module), strict=True)
        return Stack(layers), params
    name = next((name for name in (*CELLS, "Embedding", "Linear") if isinstance(module, getattr(torch.nn, name))), None)
    if name is None:
        raise TypeError(
            f"expected a torch.nn.RNN, LSTM, GRU, Embedding or Linear, got {type(module).__name__}. For a whole model, "
            "give a list of those layers in the order in which it calls them"
        )
    reasons = {
        "has a projection (proj_size)": getattr(module, "proj_size", 0),
        "renormalises its vectors (max_norm)": getattr(module, "max_norm", None),
        "scales gradients by frequency": getattr(module, "scale_grad_by_freq", False),
        "overrides forward": getattr(module.forward, "__func__", None) is not getattr(torch.nn, name).forward,
    }
    refuse("PyTorch", reasons)
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        return _with_hooks(module, name) if module._forward_pre_hooks or module._forward_hooks else _read(module, name)
    finally:
        for part, training in modes.items():
            part.training = training


def _with_hooks(module: TorchModule, name: str) -> tuple[Layer, Tree]:
    """Weight norm, spectral norm and pruning compute the weights in a hook, so a call must come first."""
    import torch

    like, rng = next(module.parameters()), np.random.default_rng(0)
    if name == "Embedding":
        xs = torch.tensor(rng.integers(module.num_embeddings, size=(3, 3)), device=like.device)
    else:
        xs = torch.tensor(rng.normal(size=(3, 3, getattr(module, "input_size", None) or module.in_features))).to(like)
    ys = module(xs)
    ys, (layer, params) = ys[0] if name in CELLS else ys, _read(module, name)
    xs, ys = (v.transpose(0, 1) if getattr(module, "batch_first", False) else v for v in (xs, ys))
    with jax.default_matmul_precision("highest"):
        ours = unroll(layer, params, xs.cpu().numpy() if name == "Embedding" else _array(xs), gradient="autodiff")[1]
    tolerance = max(1e-3, 8 * torch.finfo(like.dtype).eps)
    same = ours.shape == ys.shape and np.allclose(ours, _array(ys), tolerance, tolerance)
    refuse("PyTorch", {"has a hook that changes its inputs or outputs": not same})
    return layer, params


def _read(module: TorchModule, name: str) -> tuple[Layer, Tree]:
    if name == "Embedding":
        return Embedding(module.embedding_dim, padding_id=module.padding_idx), {
            "table": jnp.asarray(_array(module.weight))
        }
    if name == "Linear":
        w = jnp.asarray(_array(module.weight).T)
        b = jnp.zeros_like(w[0]) if module.bias is None else jnp.asarray(_array(module.bias))
        return Linear(module.out_features), {"w": w, "b": b}
    return _recurrent(module, name)


def _array(tensor: torch.Tensor) -> np.ndarray:
    """A copy, in float32 at least."""
    import torch

    return tensor.detach().to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True).numpy()


def _recurrent(module: TorchModule, name: str) -> tuple[Stack, Tree]:
    options = {"activation": module.nonlinearity} if name == "RNN" else {}
    cell = CELLS[name](module.hidden_size, bias=module.bias, **options)

    def weights(suffix: str) -> Tree:
        names = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * module.bias
        return pack(cell, *(_array(getattr(module, name + suffix)).T for name in names))

    params = tuple(
        tuple(weights(f"_l{index}{direction}") for direction in DIRECTIONS)
        if module.bidirectional
        else weights(f"_l{index}")
        for index in range(module.num_layers)
    )
    layer = Bidirectional(cell) if module.bidirectional else cell
    return Stack([layer] * module.num_layers, dropout=module.dropout), params


def to_torch(layer: Layer, params: Tree) -> TorchModule:
    """The PyTorch module that computes the same as a layer, with a copy of its weights.

    Args:
        layer: an `RNN`, `LSTM` or `GRU`, a `Bidirectional` of one, a `Stack` of equal ones, an `Embedding` or a
            `Linear`.
        params: its parameters.

    Returns:
        The `torch.nn` module of that name. A recurrent one is in evaluation mode, and takes [time, batch, features].
    """
    import torch

    if isinstance(layer, Embedding):
        return torch.nn.Embedding.from_pretrained(
            torch.tensor(np.array(params["table"])), freeze=False, padding_idx=layer.padding_id
        )
    if isinstance(layer, Linear):
        w, b = (torch.tensor(np.array(params[name])) for name in ("w", "b"))
        linear = torch.nn.Linear(*w.shape, dtype=w.dtype)
        linear.load_state_dict({"weight": w.T, "bias": b})
        return linear
    stack, params = (layer, params) if isinstance(layer, Stack) else (Stack([layer]), (params,))
    both_ways = [isinstance(member, Bidirectional) for member in stack.layers]
    members = [member.layer if isinstance(member, Bidirectional) else member for member in stack.layers]
    if others := [type(c).__name__ for c in members if type(c) not in CELLS.values()]:
        raise ValueError(
            f"no recurrent PyTorch module holds {others[0]}: export RNN, LSTM, GRU, Embedding and Linear apart"
        )
    cells = [c for c in members if isinstance(c, BuiltInCell)]
    cell = cells[0]
    forms = {
        (type(c), c.hidden_size, c.bias, getattr(c, "activation", None), b)
        for c, b in zip(cells, both_ways, strict=True)
    }
    reasons = {
        "has layers that differ (export them one by one)": len(forms) > 1,
        "has residual connections": stack.residual,
        "is the textbook GRU": not all(getattr(c, "reset_after", True) for c in cells),
        "uses leaky ReLU": getattr(cell, "activation", None) == "leaky_relu",
    }
    refuse("rnn_jax", reasons)
    if any(c.dropout != Dropout() for c in cells):
        warnings.warn("PyTorch has no dropout inside a cell: the module equals the layer without a key", stacklevel=2)
    weights: dict[str, torch.Tensor] = {}
    for index, layer_params in enumerate(params):
        for direction, p in zip(DIRECTIONS, layer_params if both_ways[0] else [layer_params], strict=False):
            arrays = {"weight_ih": p["w_x"].T, "weight_hh": p["w_h"].T}
            if cell.bias:
                b_hn = np.asarray(p.get("b_hn", p["b"][:0]))
                arrays |= {"bias_ih": p["b"], "bias_hh": np.pad(b_hn, (len(p["b"]) - len(b_hn), 0))}
            weights |= {f"{name}_l{index}{direction}": torch.from_numpy(np.array(v)) for name, v in arrays.items()}
    first = weights["weight_ih_l0"]
    options = {"nonlinearity": cell.activation} if isinstance(cell, RNN) else {}
    module = getattr(torch.nn, type(cell).__name__)(
        first.shape[1], cell.hidden_size, len(cells), bias=cell.bias, bidirectional=both_ways[0],
        dropout=stack.dropout if len(cells) > 1 else 0.0, dtype=first.dtype, **options,
    )  # fmt: skip
    module.load_state_dict(weights)
    return module.eval()
