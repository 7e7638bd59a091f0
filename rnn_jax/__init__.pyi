from . import data, initializers, interop, losses
from .bptt.devices import use_all_cores
from .bptt.hooks import Rescale
from .bptt.states import broadcast_state, length_mask, random_state, reset_state
from .bptt.unroll import unroll, unroll_states
from .cells.base import Dropout
from .cells.conv_lstm import ConvLSTM
from .cells.gru import GRU
from .cells.layer_norm_lstm import LayerNormLSTM
from .cells.lstm import LSTM
from .cells.residual_rnn import ResidualRNN
from .cells.rnn import RNN
from .errors import InputError
from .layers.bidirectional import Bidirectional
from .layers.pointwise import Embedding, Linear
from .layers.stack import Stack
from .losses import Loss
from .models.language import LanguageModel
from .tasks.settings import TextSettings
from .tasks.text import train_text
from .training.loop import Diverged, train
from .training.optimizers import clip_by_global_norm, make_optimizer
from .training.settings import TrainSettings
from .training.step import TrainStep, evaluate
from .trees import count_parameters
