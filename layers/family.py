"""The base class of the families. Other code knows a family only through these hooks and its row of `FAMILIES`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from layers.convolutions import Sparse
from layers.fitting.calibration import CalibrationData
from layers.fitting.step_hook import StepHook
from layers.options import StrictModel

GROUPED_REASON = "it is grouped or depthwise"
LINEAR_REASON = "it is linear"

LayerKind = Literal["stem", "pointwise", "narrow", "wide"]
"""The kinds of plain convolution in the default space. The last two are spatial, and differ in their input channels."""

# A model's forward function may read these from the layer that a family replaces, as in `x.view(-1, fc.in_features)`.
_SHAPE_ATTRIBUTES = ("in_channels", "out_channels", "in_features", "out_features", "kernel_size", "stride", "padding")


class Family(nn.Module, ABC):
    """Replaces one dense layer.

    A family is composed of plain layers and those of `layers.convolutions`, so it needs no code of its own to be
    counted, lowered to the engine and exported. It must define `Options`, `forward` and the abstract methods.
    """

    Options: ClassVar[type[StrictModel]]
    TRAINING_ONLY: ClassVar[tuple[str, ...]] = ()
    """Options that the fit ignores. If one is above zero, the network can be evaluated only after training."""
    INPUT_SIZES: ClassVar[tuple[str, ...]] = ()
    """Options that are a count, or a percentage of the layer's input channels."""
    OUTPUT_SIZES: ClassVar[tuple[str, ...]] = ()
    """Options that are a count, or a percentage of the layer's output channels."""
    INITIAL_QUANTILES: ClassVar[tuple[float, ...]] = (0.5,)
    """The family's initial plans in a search, from 0 (its most accurate options) to 1 (its fastest)."""
    HAS_MEASURED_SENSITIVITY: ClassVar[bool] = True
    """Whether a fitted layer's error predicts the trained one's. If not, `estimate_prior_sensitivity` is used."""
    IS_TRANSFERABLE: ClassVar[bool] = False
    """Whether it implements `get_dictionaries` and `prepare_few_shot`."""
    CAN_BE_HEAD: ClassVar[bool] = False
    """Whether it implements `reset_outputs`, and so can be a classifier that gets new classes."""
    HAS_DENSE_FORM: ClassVar[bool] = False
    """Whether it implements `convert_to_dense`, so that other plans can be fitted to a trained student."""
    NORM_INPUT_OPTION: ClassVar[str] = ""
    """The option that `reads_before_norm` depends on, for error messages."""

    options: Any

    @abstractmethod
    def __init__(self, conv: Any, options: Any) -> None:
        """Create submodules of the right shapes. `fit`, `randomize` or a state dict sets their weights."""
        super().__init__()
        self.options = options
        for name in _SHAPE_ATTRIBUTES:
            if hasattr(conv, name):
                setattr(self, name, getattr(conv, name))

    # Options and supported layers

    @staticmethod
    def get_unsupported_reason(layer: nn.Conv2d | nn.Linear) -> str | None:
        """Return why the family cannot replace `layer`, or None if it can."""
        if type(layer) is nn.Linear:
            return LINEAR_REASON
        if type(layer) is not nn.Conv2d:
            return f"it is a {type(layer).__name__}, not a plain Conv2d"
        return None if layer.groups == 1 else GROUPED_REASON

    @staticmethod
    def resolve_options(conv: nn.Conv2d, options: Any) -> Any:
        """Return the options with percentages converted to counts. Raise InputError if they do not suit `conv`."""
        return options

    @staticmethod
    def check_fit(conv: nn.Conv2d, options: Any) -> None:
        """Raise InputError if the resolved options are valid only for training from scratch."""

    @staticmethod
    def reads_before_norm(options: Any) -> bool:
        """Return whether the layer also needs the input of the batch norm whose ReLU feeds it."""
        return False

    def capture_norm_input(self, norm: nn.Module, inputs: tuple[Tensor]) -> None:
        """Receive that input, as the batch norm's forward pre-hook."""

    # Initialization

    @abstractmethod
    def fit(self, calibration: CalibrationData, block_size: int, seed: int) -> None:
        """Set the weights to approximate the dense layer. `block_size` input channels cost the engine as one does."""

    @abstractmethod
    def randomize(self, conv: Any, block_size: int, seed: int) -> None:
        """Set the weights for training from scratch. `conv` is the untrained layer that this one replaces."""

    @property
    def shares_seed(self) -> bool:
        """Whether the layer's seed must not depend on its name."""
        return False

    @classmethod
    def tie_weights(cls, model: nn.Module) -> None:
        """Tie the weights that this family's layers in `model` share. Called after initializing and before loading."""

    # Training

    @abstractmethod
    def get_sparsity(self) -> float:
        """Return the current fraction of zeros, or of closed gates."""

    def create_step_hook(self, block_size: int) -> StepHook:
        """Return the hook that keeps the layer's structure during training."""
        return lambda progress, previous_progress: None

    @staticmethod
    def can_learn_sparsity(options: Any) -> bool:
        """Return whether training may choose the `sparsity` option, by pruning `get_sparse_layer`."""
        return False

    def get_sparse_layer(self) -> Sparse | None:
        """Return the part whose zeros are never restored, so that training can skip them."""
        return None

    def compute_penalty(self) -> Tensor | None:
        """Return the term that the layer adds to the loss of its last batch."""
        return None

    # Search

    def convert_to_dense(self) -> nn.Module:
        """Return a plain layer with the same outputs. Only a family with `HAS_DENSE_FORM` has one."""
        raise NotImplementedError

    @staticmethod
    def get_default_space(kind: LayerKind) -> dict[str, Any] | None:
        """Return the family's entry in the default rule for such layers, in a study's syntax, or None to omit it."""
        return {} if kind in ("narrow", "wide") else None

    @staticmethod
    def estimate_prior_sensitivity(options: Mapping[str, Any]) -> float:
        """Return the assumed divergence with these options in all layers, if it cannot be measured."""
        raise NotImplementedError

    def apply_target_sparsity(self, run_network: Callable[[], object]) -> None:
        """Give a fitted layer the sparsity that training would, so that it can be timed.

        `run_network` runs the whole network on one batch.
        """

    @staticmethod
    def predict_trained_sparsity(options: Mapping[str, Any], sparsity: float, rate: float) -> float:
        """Return the sparsity after training, from the requested one and the family's `rate` in earlier trials."""
        return sparsity

    @staticmethod
    def estimate_sparsity_rate(options: Mapping[str, Any], fitted: float, trained: float) -> float | None:
        """Return the `rate` that explains a layer's fitted and trained sparsities, or None if they imply none."""
        return None

    # Transfer and few-shot learning

    def get_dictionaries(self) -> dict[str, nn.Parameter]:
        """Return the weights [row, input channel, ...] that another network may supply, by their state-dict keys."""
        return {}

    def prepare_few_shot(self, is_head: bool) -> None:
        """Choose the weights that few-shot learning trains. Beforehand, all but the head's are frozen."""

    def reset_outputs(self, output_count: int, block_size: int, seed: int) -> None:
        """Replace the layer's filters by `output_count` untrained ones."""
        raise NotImplementedError
