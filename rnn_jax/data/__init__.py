"""Readers, vocabularies and batching, in NumPy."""

from rnn_jax.data.batching import Buckets, Windows, evaluation_windows, pad
from rnn_jax.data.downloads import fetch
from rnn_jax.data.files import read_text
from rnn_jax.data.synthetic import adding_task, copy_task
from rnn_jax.data.tables.table import read_table
from rnn_jax.data.vocabulary import Vocabulary

__all__ = [
    "Buckets",
    "Vocabulary",
    "Windows",
    "adding_task",
    "copy_task",
    "evaluation_windows",
    "fetch",
    "pad",
    "read_table",
    "read_text",
]
