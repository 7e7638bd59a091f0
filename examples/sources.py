"""The examples' flags, and the one data set that comes as an archive."""

import argparse
from pathlib import Path

import pooch

DIGITS = "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/26eb9aaf76e81b692f806f9140c2d2777410d7a1.zip"


def arguments(description, steps):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a folder that holds the data sets; by default, download")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--pictures", type=Path, default=Path(), help="the folder for any picture")
    return parser.parse_args()


def spoken_digits(folder):
    """Takes 0 to 14 of each speaker and digit."""
    if folder:
        paths = (folder / "fsdd/recordings").iterdir()
    else:
        paths = map(Path, pooch.retrieve(DIGITS, None, processor=pooch.Unzip(), path=pooch.os_cache("rnn-jax-data")))
    return sorted(
        p for p in paths if p.suffix == ".wav" and p.parent.name == "recordings" and int(p.stem.split("_")[2]) < 15
    )
