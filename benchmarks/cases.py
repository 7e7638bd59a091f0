"""What is timed. Every contender gets the same weights and data."""

from typing import NamedTuple

import numpy as np

CELLS = ("RNN", "GRU", "LSTM")
SHAPES = [
    (1000, 1, 16, 32),
    (200, 16, 32, 64),
    (100, 32, 64, 128),
    (100, 64, 128, 256),
    (40, 20, 650, 650),
    (100, 64, 512, 512),
]
IMAGE = (16, 16)  # for the ConvLSTM
SEEDS = 8  # members of a vmap
# How many matrices of the layer's width multiply the input, and the state.
MATRICES = {"RNN": (1, 1), "CTRNN": (1, 1), "GRU": (3, 3), "MinGRU": (2, 0), "LRU": (3, 2)}


class Case(NamedTuple):
    """For a language model, `inputs` is the embedding's size."""

    # "gradient", "forward" or "stream" for a layer; "step" or "sample" for a language model; "translate" for the
    # gradient of an encoder and a decoder with attention
    work: str
    cell: str
    time: int
    batch: int
    inputs: int
    hidden: int
    variant: str = ""  # masked, resets, stacked, bidirectional, checkpoint, bfloat16, tf32, flow, seeds or noise
    vocabulary: int = 0
    layers: int = 1
    loop_unroll: int = 1

    @property
    def flops(self):
        """Of the matrix products alone, of which the way back has twice as many."""
        of_x, of_h = MATRICES.get(self.cell, (4, 4))
        rows = of_x * (self.inputs + self.hidden * (self.layers - 1)) + of_h * self.hidden * self.layers
        return (2 if self.work == "forward" else 6) * self.time * self.batch * self.hidden * (rows + self.vocabulary)

    def data(self):
        """The inputs, the gradient at the outputs, and the lengths for the masked variants."""
        rng, pixels = np.random.default_rng(0), IMAGE if self.cell == "ConvLSTM" else ()
        width = self.hidden * (1 + (self.variant == "bidirectional"))
        leading = (*[SEEDS] * (self.variant == "seeds"), self.time, self.batch, *pixels)
        xs, dys = (rng.normal(size=(*leading, n)).astype(np.float32) for n in (self.inputs, width))
        return xs, dys, np.linspace(self.time, self.time // 2, self.batch).astype(int)

    def tokens(self):
        return np.random.default_rng(0).integers(0, self.vocabulary, (self.time + 1, self.batch), np.int32)


def random_shapes(count, seed):
    rng = np.random.default_rng(seed)
    ranges = np.log([(20, 300), (2, 64), (16, 400), (32, 650)])
    return [tuple(np.exp(rng.uniform(*ranges.T)).round().astype(int).tolist()) for _ in range(count)]


def random_models(count, seed):
    rng = np.random.default_rng(seed)
    ranges = np.log([(16, 100), (8, 64), (32, 300), (64, 512), (30, 20_000), (0.7, 2.4)])
    sizes = [np.exp(rng.uniform(*ranges.T)).round().astype(int).tolist() for _ in range(count)]
    return [Case("step", "LSTM", *shape, vocabulary=words, layers=layers) for *shape, words, layers in sizes]


MODELS = [
    Case("step", "LSTM", 64, 32, 256, 256, vocabulary=65),
    Case("step", "LSTM", 50, 50, 128, 128, vocabulary=65, layers=2),
    Case("step", "LSTM", 20, 20, 200, 200, vocabulary=10_000, layers=2),
    Case("step", "LSTM", 35, 20, 200, 200, vocabulary=33_278, layers=2),
]
PEERS = ["ours", "torch", "flax"]
SQUARE = (100, 32, 128, 128)
VARIANTS = ("", "masked", "resets", "stacked", "bidirectional", "flow")


def suites(seed):
    """For each table, its races. A race is one or more cases, each with the contenders that run it."""

    def each(cases, *contenders):
        return [[(case, contenders)] for case in cases]

    def layers(cells, shapes, work="gradient", variant=""):
        return [Case(work, cell, *shape, variant) for cell in cells for shape in shapes]

    users = [
        [(lstm, ["ours"]), (lstm._replace(cell="UsersLSTM"), ["ours", "scan", "autodiff"])]
        for lstm in layers(["LSTM"], SHAPES)
    ]
    others = [*layers(["CausalConv", "ResidualRNN"], SHAPES[2:3]), Case("gradient", "ConvLSTM", 10, 8, 4, 32)]
    others += [Case("translate", "GRU", *shape, vocabulary=40) for shape in [(12, 64, 32, 64), (40, 32, 128, 256)]]
    linear, plain = ["MinGRU", "LRU"], ["ours", "plain", "unrolled"]
    nonlinear = layers(["SLSTM", "CTRNN"], SHAPES[:4]) + layers(["CTRNN"], SHAPES[1:2], variant="noise")
    return {
        "layers": each(layers(CELLS, SHAPES), *PEERS, "autodiff", "floor"),
        "random": each(layers(CELLS, random_shapes(8, seed)), *PEERS, "floor"),
        "forward": each(layers(CELLS, SHAPES, "forward"), *PEERS, "floor"),
        "allocator": each(layers(CELLS, SHAPES), *PEERS),
        "cells": users
        + each(layers(["MinimalGated"], SHAPES), "ours", "scan", "autodiff", "torch")
        + each(layers(["LowRank", "LayerNormLSTM"], SHAPES), "ours", "scan", "autodiff")
        + each(others, "ours", "autodiff", "torch"),
        "modern": each(layers(linear, SHAPES[:4]), *plain, "associative", "floor") + each(nonlinear, *plain, "floor"),
        "parallel": each(layers(linear, [SHAPES[0], SHAPES[2], (4096, 16, 32, 64)]), "ours", "scan", "parallel"),
        "seeds": each(
            layers(["GRU"], [(128, rows, 64, 128) for rows in (1, 2, 4, 8)], variant="seeds"), "ours", "flax"
        ),
        "variants": [[(Case("gradient", cell, *SQUARE, v), ["ours"]) for v in VARIANTS] for cell in CELLS],
        "scan": each(layers(CELLS, SHAPES), "scan", "baseline"),
        "steps": each(MODELS, *PEERS, "baseline"),
        "random-steps": each(random_models(6, seed), *PEERS),
        "inference": each(layers(CELLS, [(200, 1, 64, 128)], "stream"), *PEERS)
        + each([MODELS[0]._replace(work="sample", time=500, batch=1)], *PEERS),
        "growth": each(layers(["LSTM"], [(time, 4, 16, 32) for time in (100, 1000, 10_000, 100_000)]), "ours"),
        "checkpoint": [
            [(Case("gradient", cell, 4096, 16, 32, 64, v), ["ours"]) for v in ("", "checkpoint")] for cell in CELLS
        ],
        "bfloat16": [
            [(case, ["ours", "torch"]), (case._replace(variant="bfloat16"), PEERS)]
            for case in layers(["LSTM"], SHAPES[2:])
        ],
    }
