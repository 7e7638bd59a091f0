"""What the experiments share: flags, seeds, data, and the JSON from which the tables and plots are made."""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import render

import rnn_jax as rnn

CORPORA = {
    "ptb": ("ptb/ptb.train.txt", "ptb/ptb.valid.txt", "ptb/ptb.test.txt"),
    "wikitext-2": ("wikitext-2/train.txt", "wikitext-2/valid.txt", "wikitext-2/test.txt"),
    "tinyshakespeare": ("tinyshakespeare/input.txt",),
}


def rounded(values):
    """Five significant digits. JSON has no NaN or infinity: they become null."""
    if np.ndim(values):
        return [rounded(value) for value in values]
    return float(f"{values:.5g}") if np.isfinite(values) else None


def spread(values):
    """A seed that failed, or never reached its goal, counts as infinitely bad."""
    values = np.nan_to_num(np.asarray(values, np.float64), nan=np.inf, posinf=np.inf)
    return {"median": rounded(np.median(values)), "seeds": rounded(values)}


class Study:
    """One question. Each function marked `@study.part` measures some tables and plots; `study.run()` calls them."""

    def __init__(self, question, **switches):
        parser = argparse.ArgumentParser(description=question)
        parser.add_argument("--quick", action="store_true", help="a tiny run on built-in data, to check the script")
        parser.add_argument("--data", type=Path, help="a folder that holds the data sets; by default, download")
        parser.add_argument("--out", type=Path, default=Path(), help="the folder for the JSON and the plot")
        parser.add_argument("--only", nargs="+", metavar="PART", help="measure these parts, and keep the others")
        for name, meaning in switches.items():
            parser.add_argument(f"--{name}", action="store_true", help=meaning)
        self.parser, self.options, self.parts = parser, parser.parse_args(), {}
        self.quick, self.seeds = self.options.quick, range(1 if self.options.quick else 3)
        self.scratch = tempfile.TemporaryDirectory()
        # Seeds share their compiled code through the cache.
        jax.config.update("jax_compilation_cache_dir", self.scratch.name)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        rnn.use_all_cores()

    def size(self, full, quick):
        return quick if self.quick else full

    def each(self, cases):
        """All the cases, or in a quick run the last one."""
        cases = list(cases.items() if isinstance(cases, dict) else cases)
        return cases[-1:] if self.quick else cases

    def files(self, corpus):
        """Its training, validation and test files, or its one file."""
        if not self.quick:
            return [rnn.data.fetch(name, self.options.data) for name in CORPORA[corpus]]
        path = Path(self.scratch.name, "text.txt")
        path.write_text("\n".join(topics.values())[:20_000], "utf-8")
        return [path] * len(CORPORA[corpus])

    def tokens(self, corpus, unit="char", max_size=None):
        """The vocabulary, and each file's ids. Of a single file, the last tenth is the validation part."""
        texts = [rnn.data.read_text(path) for path in self.files(corpus)]
        if len(texts) == 1:
            cut = len(texts[0]) * 9 // 10
            texts = [texts[0][:cut], texts[0][cut:]]
        vocabulary = rnn.data.Vocabulary.build(texts[0], unit, max_size)
        return vocabulary, *map(vocabulary.encode, texts)

    def part(self, function):
        self.parts[function.__name__] = function
        return function

    def row(self, table, labels, runs):
        """`runs` has a dict for each seed. Its numbers become columns; its arrays are left for `line`."""
        figures = {name: spread([run[name] for run in runs]) for name, v in runs[0].items() if not np.ndim(v)}
        self.current["tables"].setdefault(table, []).append(labels | figures)
        print(table, labels, {name: figure["seeds"] for name, figure in figures.items()}, file=sys.stderr, flush=True)

    def line(self, plot, label, x, curves):
        """`plot` is a `render.Plot`, and `curves` has one for each seed."""
        low, median, high = np.quantile(np.asarray(curves, np.float64), [0, 0.5, 1], axis=0, method="nearest")
        line = {"x": rounded(x), "median": rounded(median), "low": rounded(low), "high": rounded(high)}
        self.current["plots"].setdefault(plot.title, plot._asdict() | {"lines": {}})["lines"][label] = line

    def run(self, name=None):
        if unknown := set(self.options.only or ()) - set(self.parts):
            self.parser.error(f"there is no part {min(unknown)}; there are {', '.join(self.parts)}")
        name = (name or Path(sys.argv[0]).stem) + ("_quick" if self.quick else "")
        path = self.options.out / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        for part in self.options.only or self.parts:
            self.current, start = {"tables": {}, "plots": {}}, time.monotonic()
            self.parts[part]()
            self.current |= {"seconds": round(time.monotonic() - start), "machine": machine()}
            results = (json.loads(path.read_text()) if path.exists() else {}) | {part: self.current}
            results = {part: results[part] for part in self.parts if part in results}
            path.write_text(json.dumps(results, separators=(",", ":")) + "\n")
        render.draw(results, path.with_suffix(".png"))
        print("\n\n".join(render.tables(results).values()))


def machine():
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"device": jax.devices()[0].device_kind, "cpu": platform.machine(), "cores": cores, "jax": jax.__version__}
