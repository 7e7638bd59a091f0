from . import data, initializers, interop, losses, report
from .bptt.devices import use_all_cores
from .bptt.hooks import Rescale
from .bptt.states import broadcast_state, length_mask, random_state, reset_state
from .bptt.unroll import unroll, unroll_states
from .cells.base import Dropout
from .cells.causal_conv import CausalConv
from .cells.conv_lstm import ConvLSTM
from .cells.gru import GRU
from .cells.layer_norm_lstm import LayerNormLSTM
from .cells.lstm import LSTM
from .cells.residual_rnn import ResidualRNN
from .cells.rnn import RNN
from .diagnostics.diagnose import diagnose
from .diagnostics.dynamics import gate_values, recurrence, summarise_gate
from .diagnostics.flow import gradient_flow
from .diagnostics.gradient_check import check_gradients
from .diagnostics.lag import decay_rate, gradient_by_lag, memory_horizon
from .diagnostics.parameters import gradient_statistics
from .diagnostics.timing import compare_gradients
from .diagnostics.truncation import truncation_cost
from .errors import InputError
from .layers.attention import attend
from .layers.bidirectional import Bidirectional
from .layers.pointwise import Embedding, Linear
from .layers.stack import Stack
from .layers.stream import Stream
from .losses.basic import Loss
from .models.encoder_decoder import EncoderDecoder
from .models.forecaster import Forecaster
from .models.labelling import Classifier, Tagger
from .models.language import LanguageModel
from .tasks.runs import diagnose_run, load_params, load_run
from .tasks.series import train_series
from .tasks.settings import SeriesSettings, TextSettings
from .tasks.text import train_text
from .training.loop import Diverged, train
from .training.optimizers import clip_by_global_norm, make_optimizer
from .training.settings import TrainSettings
from .training.step import TrainStep, evaluate
from .training.sweep import sweep
from .trees import count_parameters
