"""The PyTorch script that the default `rnn-jax train text` is raced against: python torch_char_lm.py FILE"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

STEPS, WINDOW, BATCH = 2000, 64, 32

torch.manual_seed(0)
symbols, ids = np.unique(np.frombuffer(Path(sys.argv[1]).read_bytes(), np.uint8), return_inverse=True)
training, validation = torch.tensor(ids).split(len(ids) * 9 // 10)
embedding, lstm, readout = model = nn.ModuleList(
    [nn.Embedding(len(symbols), 64), nn.LSTM(64, 256), nn.Linear(256, len(symbols))]
)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)


def loss_of(tokens, state=None):
    hs, state = lstm(embedding(tokens[:-1]), state)
    return nn.functional.cross_entropy(readout(hs).flatten(0, 1), tokens[1:].flatten()), [v.detach() for v in state]


offsets, state = torch.arange(WINDOW + 1)[:, None] + torch.arange(BATCH) * (len(training) // BATCH), None
for step in range(STEPS):
    loss, state = loss_of(training[(offsets + step * WINDOW) % len(training)], state)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    schedule.step()

with torch.inference_mode():
    rows = validation[: len(validation) // BATCH * BATCH].view(BATCH, -1).T
    print(f"validation loss {loss_of(rows)[0]:.4f}", flush=True)
