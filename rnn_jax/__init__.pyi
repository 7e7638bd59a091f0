from . import data as data, initializers as initializers, interop as interop, losses as losses, report as report
from .bptt.cpu import use_all_cores as use_all_cores
from .bptt.explain import explain as explain
from .bptt.hooks import Rescale as Rescale
from .bptt.options import UnrollOptions as UnrollOptions
from .bptt.states import (
    broadcast_state as broadcast_state,
    length_mask as length_mask,
    random_state as random_state,
    reset_state as reset_state,
)
from .bptt.unroll import unroll as unroll, unroll_states as unroll_states
from .cells.base import Dropout as Dropout, HiddenState as HiddenState
from .cells.causal_conv import CausalConv as CausalConv, ConvState as ConvState
from .cells.conv_lstm import ConvLSTM as ConvLSTM
from .cells.ctrnn import CTRNN as CTRNN
from .cells.gru import GRU as GRU
from .cells.layer_norm_lstm import LayerNormLSTM as LayerNormLSTM
from .cells.lru import LRU as LRU, LRUState as LRUState
from .cells.lstm import LSTM as LSTM, LSTMState as LSTMState
from .cells.min_gru import MinGRU as MinGRU
from .cells.protocols import Cell as Cell
from .cells.residual_rnn import ResidualRNN as ResidualRNN
from .cells.rnn import RNN as RNN
from .cells.slstm import SLSTM as SLSTM, SLSTMState as SLSTMState
from .diagnostics.diagnose import diagnose as diagnose
from .diagnostics.dynamics import gate_values as gate_values, recurrence as recurrence, summarise_gate as summarise_gate
from .diagnostics.fixed_points import fixed_points as fixed_points
from .diagnostics.flow import gradient_flow as gradient_flow
from .diagnostics.gradient_check import check_gradients as check_gradients
from .diagnostics.lag import (
    decay_rate as decay_rate,
    gradient_by_lag as gradient_by_lag,
    memory_horizon as memory_horizon,
)
from .diagnostics.lyapunov import lyapunov_spectrum as lyapunov_spectrum
from .diagnostics.parameters import gradient_statistics as gradient_statistics
from .diagnostics.timing import compare_gradients as compare_gradients
from .diagnostics.truncation import truncation_cost as truncation_cost
from .errors import InputError as InputError
from .layers.attention import attend as attend
from .layers.bidirectional import Bidirectional as Bidirectional
from .layers.feed_forward import FeedForward as FeedForward
from .layers.pointwise import Embedding as Embedding, Linear as Linear
from .layers.stack import Stack as Stack
from .layers.stream import Stream as Stream
from .losses.basic import Loss as Loss
from .models.encoder_decoder import EncoderDecoder as EncoderDecoder
from .models.forecaster import Forecaster as Forecaster
from .models.labelling import Classifier as Classifier, Tagger as Tagger
from .models.language import LanguageModel as LanguageModel
from .tasks.runs import diagnose_run as diagnose_run, load_params as load_params, load_run as load_run
from .tasks.series import train_series as train_series
from .tasks.series_run import SeriesRun as SeriesRun
from .tasks.settings import SeriesSettings as SeriesSettings, TextSettings as TextSettings
from .tasks.text import train_text as train_text
from .tasks.text_run import TextRun as TextRun
from .training.evaluation import evaluate as evaluate
from .training.optimizers import clip_by_global_norm as clip_by_global_norm, make_optimizer as make_optimizer
from .training.settings import TrainSettings as TrainSettings
from .training.step import TrainStep as TrainStep
from .training.sweep import sweep as sweep
from .training.train import Diverged as Diverged, train as train
from .weights import count_parameters as count_parameters
