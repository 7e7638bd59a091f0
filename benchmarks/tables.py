"""The results as Markdown tables and as a chart."""

from statistics import geometric_mean

import numpy as np
from cases import CELLS, Case
from matplotlib.figure import Figure

TITLES = {
    "layers": "One layer, forward and backward",
    "random": "The same on shapes drawn at random",
    "steps": "A whole training step of an LSTM language model",
    "variants": "Masks, resets, stacks, two directions and `gradient_flow`",
    "inference": "Forward only; 200 streaming steps; sampling 500 tokens",
    "growth": "Growth with the length",
    "checkpoint": "`checkpoint=64`",
    "cells": "A user's cell, and the cells that PyTorch lacks (there a plain loop)",
    "bfloat16": "bfloat16 products, against the peers in bfloat16",
}


def speedup(timings, peers=("torch", "flax"), contender="ours"):
    times = [timings[name]["ms"] for name in peers if name in timings]
    return min(times) / timings[contender]["ms"] if times else None


def markdown_table(rows):
    columns = list(dict.fromkeys(name for row in rows for name, value in row.items() if value is not None))
    lines = [columns, ["---"] * len(columns)]
    lines += [[f"{v:.2f}" if isinstance(v := row.get(name), float) else v or "" for name in columns] for row in rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _rows(suite, entries, flops):
    plain = {}
    for entry in entries:
        case, timings = Case(*entry["case"]), entry["timings"]
        ours = timings["ours"]
        plain.setdefault(case._replace(variant=""), ours["ms"])
        words = [case.work * (suite == "inference"), f"{case.layers} x" * (case.layers > 1), case.cell, case.variant]
        row = {"case": " ".join(filter(None, [*words, f"{case.vocabulary:,} tokens" * bool(case.vocabulary)]))}
        row["T, B, D, H"] = ", ".join(map(str, case[2:6]))
        row |= {
            name: f"{timing['ms']:.3g} ±{timing['spread']:.0%}".replace("e+03", "e3")
            for name, timing in timings.items()
        }
        row["x fastest peer"] = speedup(timings)
        if case.variant:
            parts = 2 if case.variant in ("stacked", "bidirectional") else 1
            row["cost over plain, a layer"] = ours["ms"] / parts / plain[case._replace(variant="")]
        if suite in ("layers", "random", "steps"):
            row["share of floor"] = 1e3 * case.flops / flops / ours["ms"]
        if suite in ("layers", "growth"):
            row["compile, s"] = ours["compile_seconds"]
        if suite in ("layers", "checkpoint"):
            row["saved over autodiff's"] = ours["saved_share"]
        if suite == "growth":
            row["µs a step"] = 1e3 * ours["ms"] / case.time
        yield row


def _means(entries):
    for cell in CELLS:
        timings = [entry["timings"] for entry in entries if entry["case"][1] == cell]
        row = {"geometric mean": cell}
        for label, peers in {"fastest peer": ("torch", "flax"), "Flax": ("flax",), "autodiff": ("autodiff",)}.items():
            if timings and speedup(timings[0], peers):
                row[f"x {label}"] = geometric_mean(speedup(t, peers) for t in timings)
        if "x fastest peer" in row:
            row["worst shape"] = min(map(speedup, timings))
            for name in ("ours, no spare threads", "ours, 1 device"):
                if name in timings[0]:
                    row[f"{name}: x fastest peer"] = geometric_mean(speedup(t, contender=name) for t in timings)
            yield row


def markdown(results):
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        "# Benchmark results",
        f"Written by `python benchmarks/run.py` on {machine['processor']} ({machine['backend']} backend, "
        f"{machine['flops'] / 1e9:.0f} GFLOP/s on a large product), with {versions}. Times are "
        "medians in milliseconds, "
        "with the interquartile range. [The method](../../docs/benchmarks.md) explains the columns.",
    ]
    for suite, title in TITLES.items():
        if suite in results:
            means = list(_means(results[suite])) if suite in ("layers", "random") else []
            parts += [
                f"## {title}",
                *[markdown_table(means)] * bool(means),
                markdown_table(list(_rows(suite, results[suite], machine["flops"]))),
            ]
    if "quality" in results:
        rows = [
            {"command": n, "seconds": str(r["seconds"]), "nats a character": str(r["loss"])}
            for n, r in results["quality"].items()
        ]
        parts += ["## From the command to the final loss on Tiny Shakespeare", markdown_table(rows)]
    return "\n\n".join(parts) + "\n"


def chart(results):
    labels = {"ours": "rnn_jax, manual", "autodiff": "rnn_jax, autodiff", "torch": "PyTorch", "flax": "Flax"}
    figure = Figure((12, 4.6), layout="constrained")
    for axes, cell in zip(figure.subplots(1, 3, sharey=True, sharex=True), CELLS, strict=True):
        entries = [(Case(*e["case"]), e["timings"]) for e in results["layers"] if e["case"][1] == cell]
        for k, (name, label) in enumerate(labels.items()):
            if entries and name in entries[0][1]:
                shares = [
                    1e5 * case.flops / results["machine"]["flops"] / timings[name]["ms"] for case, timings in entries
                ]
                bars = axes.barh(
                    np.arange(len(entries)) + 0.21 * k, shares, 0.2, label=label, color=["C0", "#9ecae1", "C1", "C7"][k]
                )
                axes.bar_label(bars, [f"{timings[name]['ms']:.3g} ms" for _, timings in entries], padding=2, fontsize=7)
        if entries:
            axes.set_yticks(
                np.arange(len(entries)) + 0.32, [f"T {c.time}, B {c.batch}, H {c.hidden}" for c, _ in entries]
            )
        axes.set(title=cell, xlabel="% of the floor's speed (longer is faster)", xlim=(0, 110))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].invert_yaxis()
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure
