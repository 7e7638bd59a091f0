"""PyTorch's side of each case: its own layers where it has them, and a plain loop where it does not."""

import jax
import numpy as np
import torch
from harness import Job
from ours import build
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnn_jax as rnn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _tensor(array, **options):
    return torch.tensor(np.array(array), device=DEVICE, **options)


def _job(run, check=None):
    def finished():
        result = run()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return result

    return Job(finished, check or (lambda arrays: [v.detach().double().norm().item() for v in arrays or ()]))


def prepare(case, name):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = case.variant == "tf32"
    layer, params = build(case)
    if case.work == "translate":
        return _translation(case, layer, params)
    if case.vocabulary:
        return _language_model(case, layer, params)
    xs, dys, lengths = case.data()
    dtype = torch.bfloat16 if case.variant == "bfloat16" else torch.float32
    xs, dys = _tensor(xs, dtype=dtype, requires_grad=True), _tensor(dys, dtype=dtype)
    if case.cell in LOOPS:
        weights = jax.tree.map(lambda v: _tensor(v, requires_grad=True), params)
        forward, leaves = (lambda: LOOPS[case.cell](weights, xs, case.hidden)), jax.tree.leaves(weights)
    else:
        module = rnn.interop.to_torch(layer, params).to(DEVICE, dtype).train()
        leaves = list(module.parameters())

        def forward():
            if case.variant == "masked":
                return pad_packed_sequence(module(pack_padded_sequence(xs, lengths))[0])[0]
            return module(xs)[0]

    def gradient():
        ys = forward()
        return ys, torch.autograd.grad(ys, [xs, *leaves], dys)[0]

    if case.work == "gradient":
        return _job(gradient)
    if case.work == "forward":
        return _job(torch.inference_mode()(lambda: [forward()]))
    cell = getattr(torch.nn, f"{case.cell}Cell")(case.inputs, case.hidden, device=DEVICE)

    @torch.inference_mode()
    def stream(state=None):
        for x in xs:
            state = cell(x, state)

    return _job(stream)


def _language_model(case, model, params):
    module = rnn.interop.to_torch(model.layer, params["layer"]).to(DEVICE).train()
    table, w, b = (
        _tensor(v, requires_grad=True) for v in (params["embedding"], params["readout"]["w"], params["readout"]["b"])
    )
    for name, value in module.named_parameters():
        value.requires_grad_("bias_hh" not in name)  # one bias, as the others have
    leaves = [table, w, b, *(p for p in module.parameters() if p.requires_grad)]
    optimizer, tokens, states = (
        torch.optim.Adam(leaves, 1e-3, fused=True),
        _tensor(case.tokens(), dtype=torch.long),
        [None],
    )

    def step():
        hs, state = module(F.embedding(tokens[:-1], table), states[0])
        loss = F.cross_entropy(F.linear(hs, w, b).flatten(0, 1), tokens[1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(leaves, 5.0)
        optimizer.step()
        states[0] = tuple(v.detach() for v in state)
        return loss, norm

    cell = torch.nn.LSTMCell(case.inputs, case.hidden, device=DEVICE)

    @torch.inference_mode()
    def sample(token=tokens[0], state=None):
        for _ in range(case.time):
            state = cell(table[token], state)
            token = torch.multinomial(F.linear(state[0], w, b).softmax(-1), 1)[0]

    return _job(step if case.work == "step" else sample)


def _translation(case, model, params):
    """Under teacher forcing the embeddings and the readout need no loop."""
    encoder, layer = (rnn.interop.to_torch(getattr(model, n), params[n]).to(DEVICE) for n in ("encoder", "decoder"))
    decoder = torch.nn.GRUCell(layer.input_size, case.hidden, device=DEVICE)
    decoder.load_state_dict({name.removesuffix("_l0"): v for name, v in layer.state_dict().items()})
    (source,), (target,), (b_keys, w_keys), (b, w) = own = [
        [_tensor(v, requires_grad=True) for _, v in sorted(params[name].items())]
        for name in ("source", "target", "keys", "readout")
    ]
    leaves = [*(v for group in own for v in group), *encoder.train().parameters(), *decoder.parameters()]
    tokens = _tensor(case.tokens(), dtype=torch.long)
    previous = torch.cat([0 * tokens[:1], tokens[1:-1]])

    def gradient():
        memory = encoder(F.embedding(tokens[:-1], source))[0].transpose(0, 1).contiguous()
        keys, context, h, features = (memory @ w_keys + b_keys) / case.hidden**0.5, memory[:, -1], None, []
        for x in F.embedding(previous, target).unbind():
            h = decoder(torch.cat([x, context], -1), h)
            context = (torch.bmm(h[:, None], keys.mT).softmax(-1) @ memory)[:, 0]
            features.append(torch.cat([h, context], -1))
        loss = F.cross_entropy((torch.stack(features) @ w + b).flatten(0, 1), tokens[1:].flatten())
        return loss, torch.autograd.grad(loss, leaves)[0]

    return _job(gradient)


def _residual_rnn(p, xs, size):
    h, hs = xs.new_zeros(xs.shape[1], size), []
    u, skips = (xs @ p["w_x"]).chunk(2, -1)
    for z, skip in zip((u + p["b"]).unbind(), skips.unbind(), strict=True):
        h = torch.addmm(z, h, p["w_h"]).tanh() + skip
        hs.append(h)
    return torch.stack(hs)


def _minimal_gated(p, xs, size):
    """With both input products taken out of the loop."""
    (f_x, f_h), (n_x, n_h) = (w.split([xs.shape[-1], size]) for w in p)
    h, hs = xs.new_zeros(xs.shape[1], size), []
    for u_f, u_n in zip((xs @ f_x).unbind(), (xs @ n_x).unbind(), strict=True):
        f = torch.addmm(u_f, h, f_h).sigmoid()
        h = torch.lerp(h, torch.addmm(u_n, f * h, n_h).tanh(), f)
        hs.append(h)
    return torch.stack(hs)


def _lstm_loop(us, zeros, gates, squash, axis):
    h, c, hs = zeros, zeros, []
    for u in us.unbind():
        i, f, g, o = gates(u, h).chunk(4, axis)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * squash(c).tanh()
        hs.append(h)
    return torch.stack(hs)


def _layer_norm_lstm(p, xs, size):
    return _lstm_loop(
        xs @ p["w_x"],
        xs.new_zeros(xs.shape[1], size),
        lambda u, h: F.layer_norm(torch.addmm(u, h, p["w_h"]), (4 * size,), p["gain"], p["b"]),
        lambda c: F.layer_norm(c, (size,), p["gain_c"], p["b_c"]),
        -1,
    )


def _conv_lstm(p, xs, size):
    w_x, w_h = (
        p[name].reshape(3, 3, -1, 4 * size).permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        for name in ("w_x", "w_h")
    )
    us = F.conv2d(xs.flatten(0, 1).permute(0, 3, 1, 2), w_x, p["b"], padding=1).unflatten(0, xs.shape[:2])
    hs = _lstm_loop(us, torch.zeros_like(us[0, :, :size]), lambda u, h: u + F.conv2d(h, w_h, padding=1), lambda c: c, 1)
    return hs.permute(0, 1, 3, 4, 2)


def _causal_conv(p, xs, size):
    """No loop is needed. Our first block of columns weighs the newest input; PyTorch's last tap does."""
    kernel = p["w_x"].unflatten(1, (-1, size)).permute(2, 0, 1).flip(-1)
    return F.conv1d(F.pad(xs.permute(1, 2, 0), (kernel.shape[-1] - 1, 0)), kernel, p["b"]).permute(2, 0, 1)


LOOPS = {
    "MinimalGated": _minimal_gated,
    "CausalConv": _causal_conv,
    "ResidualRNN": _residual_rnn,
    "LayerNormLSTM": _layer_norm_lstm,
    "ConvLSTM": _conv_lstm,
}
