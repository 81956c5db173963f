"""Builds the graphs of a run's trials again from their weights, for another input size."""

from torch import nn

from layers.errors import InputError
from layers.lowering.onnx_fallback import export_onnx
from layers.lowering.simulation import simulate
from layers.modules.output_adapter import adapt_output
from layers.modules.state import create_probe, eval_mode
from search.config.model_factory import build_model
from search.data.splits import open_split
from search.deployment.resized_run import ResizedRun
from search.storage.records import TrainingSummary
from search.storage.results import Point
from search.storage.run_directory import BASELINE_TRIAL, ORIGINAL_ONNX_FILE, RunDirectory
from search.storage.trusted_projects import load_model_project
from search.system.failures import describe_error
from search.training.artifacts import save_trial
from search.training.context import CALIBRATION_IMAGES, count_fit_images
from spaces.definition.plan import PLAN_FILE, read_plan
from spaces.definition.resolution import ImageSize
from spaces.transforms.serialization import load_student, read_head_name


def rebuild_trials(run: RunDirectory, points: list[Point], size: ImageSize, resized_run: ResizedRun) -> None:
    """Write the trials of `points` to `resized_run`, with the original and the dense model that they are compared with.

    Raise InputError if the model cannot take `size`, or if its code is not trusted on this machine.
    """
    project = load_model_project(run)
    config = run.read_config()
    baseline = run.read_baseline_config()
    train = open_split(run.data, "train")
    resized_train = train.with_input_size(size)
    images = resized_train.read_images(slice(min(CALIBRATION_IMAGES, count_fit_images(resized_train.inputs.shape))))
    numbers = {BASELINE_TRIAL, *(point.trial for point in points), *(point.reference_trial for point in points)}
    for number in sorted(numbers):
        path = run.get_trial_path(number)
        plan = read_plan(path / PLAN_FILE)
        student = load_student(path, build_model(config, project, plan_arguments=plan.arguments))
        _check_input_size(student, train.inputs.shape, size, baseline.classifies)
        graph = simulate(student, images, plan.precision).build_graph()
        resized_path = resized_run.get_trial_path(number)
        head = read_head_name(path)
        save_trial(resized_path, plan, student, graph, images, TrainingSummary(), head, train.inputs.shape)
        if number == BASELINE_TRIAL:
            (resized_path / ORIGINAL_ONNX_FILE).write_bytes(export_onnx(student, images).SerializeToString())


def _check_input_size(model: nn.Module, run_shape: tuple[int, ...], size: ImageSize, classifies: bool) -> None:
    """Raise InputError unless the model gives one output for each image of `size`, and a classifier its classes."""
    problem = "the model takes {}x{} inputs, but not {}x{}".format(*run_shape[1:], *size)
    remedy = "Try a multiple of its total stride. A network with a fixed flatten or view takes only its run's size."
    with adapt_output(model, run_shape), eval_mode(model):
        expected_shape = tuple(model(create_probe(model, run_shape)).shape)
        try:
            shape = tuple(model(create_probe(model, (run_shape[0], *size))).shape)
        except Exception as error:  # the user's model may raise anything
            raise InputError(f"{problem} ({describe_error(error).rstrip('.')}). {remedy}", key="size") from None
    is_valid = shape == expected_shape if classifies else shape[:1] == expected_shape[:1]
    if not is_valid:
        message = f"{problem}: a batch gives outputs of shape {shape}, expected {expected_shape}. {remedy}"
        raise InputError(message, key="size")
