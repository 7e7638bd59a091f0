"""The public data sets that the examples, experiments and notebooks use."""

from pathlib import Path

from rnn_jax.errors import InputError

REGISTRY = Path(__file__).with_name("registry.txt")  # name, SHA-256, address


def fetch(name: str, folder: str | Path | None = None) -> Path:
    """The path of a public data set's file: under `folder`, or downloaded once and checked by its hash.

    Args:
        name: the file, such as `"ptb/ptb.train.txt"`.
        folder: a folder that already holds it under that name. By default it is downloaded to the user's cache.
    """
    if folder is not None:
        return Path(folder) / name
    import pooch

    downloads = pooch.create(pooch.os_cache("rnn-jax-data"), "")
    downloads.load_registry(REGISTRY)
    if name not in downloads.registry:
        raise InputError(f"there is no data set file {name!r}; there are {', '.join(downloads.registry)}")
    try:
        return Path(downloads.fetch(name))
    except (OSError, ValueError) as error:  # a wrong hash is a ValueError
        raise InputError(
            f"cannot download {downloads.get_url(name)}: {error}. Give a folder that holds {name} instead"
        ) from error
