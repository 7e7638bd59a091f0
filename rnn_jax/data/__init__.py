"""Readers, vocabularies and batching, in NumPy."""

from rnn_jax.data.batching import Windows, evaluation_windows
from rnn_jax.data.files import read_text
from rnn_jax.data.synthetic import adding_task, copy_task
from rnn_jax.data.vocabulary import Vocabulary

__all__ = ["Vocabulary", "Windows", "adding_task", "copy_task", "evaluation_windows", "read_text"]
