from . import data, initializers, interop, losses
from .bptt.devices import use_all_cores
from .bptt.hooks import Rescale
from .bptt.unroll import unroll, unroll_states
from .cells.base import Dropout
from .cells.gru import GRU
from .cells.lstm import LSTM
from .cells.rnn import RNN
from .layers.bidirectional import Bidirectional
from .layers.stack import Stack
