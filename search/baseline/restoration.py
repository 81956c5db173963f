"""Rebuilds the baseline of a prepared run from its stored decisions."""

from layers.modules.normalization import normalize_model
from search.baseline.input_prior import InputPrior
from search.baseline.model_loading import build_architecture, filter_defaults, load_checkpoint
from search.baseline.output_spec import OutputSpec, fit_head
from search.baseline.records import Baseline, StatusCallback
from search.baseline.source_preparation import order_classes, split_source
from search.config.loader import Study
from search.data.preprocessing import Preprocessing
from search.data.source import DatasetSource
from search.data.splitting import limit_shots
from search.storage.schemas import BaselineConfig
from spaces.analysis.head import find_head


def restore_baseline(
    study: Study, raw_source: DatasetSource, stored: BaselineConfig, report: StatusCallback
) -> Baseline:
    """Return the baseline that `stored` describes. Nothing is inferred or downloaded."""
    data = study.settings.data
    inputs = Preprocessing.from_stored(stored)
    source = split_source(raw_source, data, report, is_trained=stored.trained, deduplicate=stored.deduplicated)
    source = limit_shots(source, data.shots)
    source = order_classes(source, None, tuple(stored.classes))

    model = build_architecture(study, report)
    filter_defaults(study, model, InputPrior(data, (inputs,)), may_resize=False)  # raises unless the model runs
    head = find_head(model, inputs.shape)
    load_checkpoint(study, model, head)
    fit_head(study, model, head, OutputSpec.from_stored(stored), len(stored.classes), reinitialize=False)
    return Baseline(normalize_model(model, inputs.shape), source, inputs, stored)
