"""Describes one trial: its accuracy, its speed and each of its layers."""

from dataclasses import asdict
from typing import Any

from layers.errors import InputError
from search.storage.reader import Records
from search.storage.records import TrialDetails, TrialSpec
from search.storage.results import Point, Results
from search.storage.run_directory import BASELINE_TRIAL

_MAX_LISTED_CLASSES = 5
_SPARSITY_TOLERANCE = 0.005  # between the planned and the trained sparsity, beyond which both are shown
_OTHER_OPERATIONS = ""  # the layer name of pooling, layout conversions and operators without a kernel

LAYER_COLUMNS = ("layer", "family", "settings", "M MACs before", "after", "ms before", "after", "damage")
LAYER_TABLE_NOTE = (
    "A layer's milliseconds are its share of the whole latency, from a profile. Damage is how far the outputs move, "
    "before training, when the layer's group is the only change."
)


def describe_trial(results: Results, records: Records, number: int) -> dict[str, Any]:
    """Return the content of `search show --json`."""
    if number in results.failures:
        raise InputError(f"Trial {number} failed: {results.failures[number]}")
    if number in results.stopped:
        raise InputError(f"Trial {number} was stopped before training, for its stitched score.")
    point = results.get_point(number)
    return asdict(point) | {
        "on_front": point in results.front,
        "layers": list_layer_details(point, records),
        "accuracy_by_class": get_trial_details(records, number).class_accuracies,
        "export": results.format_command(point),
    }


def get_trial_details(records: Records, number: int) -> TrialDetails:
    """Return the details of a measured trial, from records that were read with their details."""
    details = records[number].details
    assert details is not None
    return details


def list_layer_details(point: Point, records: Records) -> list[dict[str, Any]]:
    """Return each layer's configuration and its costs before and after. The last row holds all other operations."""
    baseline = get_trial_details(records, BASELINE_TRIAL)
    trial = get_trial_details(records, point.trial)
    sensitivities = _find_root_spec(records, point.trial).sensitivity
    baseline_ms = point.latency_ms * point.speedup  # as it was timed together with this point
    all_names = baseline.macs | trial.macs
    names = [name for name in all_names if name != _OTHER_OPERATIONS]
    if _OTHER_OPERATIONS in all_names:
        names.append(_OTHER_OPERATIONS)
    rows = []
    for name in names:
        costs = {
            "trained_sparsity": point.sparsity.get(name, {}).get("trained"),
            "macs_before": baseline.macs.get(name, 0),
            "macs": trial.macs.get(name, 0),
            "ms_before": baseline.time_fractions.get(name, 0) * baseline_ms,
            "ms": trial.time_fractions.get(name, 0) * point.latency_ms,
            "damage": sensitivities.get(name),
        }
        rows.append(_describe_layer_config(point, name) | costs)
    return rows


def _find_root_spec(records: Records, number: int) -> TrialSpec:
    """Return the specification of the trial that fitted the plan from which trial `number` was trained."""
    parent = records[number].spec.parent
    # A parent precedes its child, which ends the loop for a damaged run too.
    while parent is not None and BASELINE_TRIAL < parent < number:
        number = parent
        parent = records[number].spec.parent
    return records[number].spec


def _describe_layer_config(point: Point, name: str) -> dict[str, Any]:
    if name == _OTHER_OPERATIONS:
        return {"layer": "(the rest)", "family": "", "options": {}}
    options = dict(point.plan["layers"].get(name, {"family": "dense"}))
    family = options.pop("family")
    return {"layer": name, "family": family, "options": options}


def format_layer_cells(layer: dict[str, Any]) -> list[str]:
    """Return the cells under `LAYER_COLUMNS` for a row of `list_layer_details`."""
    return [
        layer["layer"],
        layer["family"],
        _format_options(layer["options"], layer["trained_sparsity"]),
        f"{layer['macs_before'] / 1e6:.2f}",
        f"{layer['macs'] / 1e6:.2f}",
        f"{layer['ms_before']:.3f}",
        f"{layer['ms']:.3f}",
        "" if layer["damage"] is None else f"{layer['damage']:.2g}",
    ]


def _format_options(options: dict[str, Any], trained_sparsity: float | None) -> str:
    texts = {key: f"{value:.3g}" if isinstance(value, float) else value for key, value in options.items() if value}
    if trained_sparsity is not None:
        planned_sparsity = options.get("sparsity", trained_sparsity)
        if abs(trained_sparsity - planned_sparsity) > _SPARSITY_TOLERANCE:
            texts["sparsity"] = f"{texts.get('sparsity', 0)} (reached {trained_sparsity:.3g})"
    return ", ".join(f"{key} {text}" for key, text in texts.items())


def format_interval(value: float, margin: float | None, digits: int = 1) -> str:
    text = f"{value:.{digits}f}"
    return f"{text} ± {margin:.{digits}f}" if margin else text


def get_accuracy_label(point: Point) -> str:
    """Return the title of a plot's accuracy axis."""
    label = f"validation {point.score_name}" if point.metric is not None else f"validation {point.score_name} (%)"
    return f"{label}, on seen images" if point.validation_seen else label


def format_score_title(point: Point) -> str:
    return point.score_name.capitalize() if point.metric is None else point.score_name


def describe_score_scale(point: Point) -> list[str]:
    """Return what a point of drop is, where accuracy is not that of labelled classes."""
    if point.accuracy_kind == "agreement":
        return ["Agreement is with the original's predictions. It falls faster than accuracy on labels does."]
    if point.metric_step is None:
        return []
    origin = ", which is 1% of the original's" if point.accuracy_kind == "metric" else ""
    return [f"A point of drop is {abs(point.metric_step):.3g} of {point.score_name}{origin}."]


def describe_seen_images(point: Point) -> list[str]:
    """Return a warning if the point's figures come from images that the original may have been trained on."""
    seen = {"validation": point.validation_seen, "test": point.test_seen}
    names = " and ".join(name for name, is_seen in seen.items() if is_seen)
    if not names:
        return []
    return [
        f"The {names} images may have been seen in training or selection, so accuracies and drops on them may not "
        "hold for new images. Add unseen images to the data as validation and test splits."
    ]


def describe_lost_classes(point: Point) -> str:
    names = ", ".join(point.lost_classes[:_MAX_LISTED_CLASSES])
    if len(point.lost_classes) > _MAX_LISTED_CLASSES:
        names += f" and {len(point.lost_classes) - _MAX_LISTED_CLASSES} more"
    noun = "class" if len(point.lost_classes) == 1 else "classes"
    return f"It loses the {noun} {names}, with under a third of the dense model's accuracy there."


def describe_accuracy(point: Point) -> list[str]:
    """Return the point's figures on the validation and test images, with their caveats."""
    name = format_score_title(point)
    drop = format_interval(point.drop, point.drop_margin)
    lines = [
        f"{name} {point.format_score(is_named=False)}, drop {drop} from the best dense model, "
        f"trial {point.reference_trial}."
    ]
    if point.equal_training_drop != point.drop:
        lines[0] += f" At equal training the drop is {point.equal_training_drop:.1f}."
    if point.test_accuracy is not None and point.test_drop is not None:
        test_drop = format_interval(point.test_drop, point.test_drop_margin)
        test_score = point.format_score(point.test_accuracy)
        lines.append(f"On test: {test_score}, drop {test_drop} from trial {point.test_reference_trial}.")
        if point.test_drop_margin is None:
            lines[-1] += " It has no margin, because the metric is too slow to resample or the images are too few."
        if point.test_agreement is not None and point.accuracy_kind != "agreement":
            lines[-1] += f" It agrees with the original on {point.test_agreement:.1f}% of the images."
    if point.worst_class_accuracy is not None:
        lines.append(f"Worst class: {point.worst_class}, {point.worst_class_accuracy:.1f}%.")
    if point.lost_classes:
        lines.append(f"{describe_lost_classes(point)} No selector chooses it.")
    return lines + describe_seen_images(point)


def summarize_point(point: Point) -> list[str]:
    """Return the lines that `search show` and the report put above a trial's layers."""
    speedup = format_interval(point.speedup, point.speedup_spread, 2)
    lines = [
        f"Trial {point.trial}: {point.precision} {point.summary}",
        *describe_accuracy(point),
        f"Speedup {speedup}, {point.latency_ms:.3g} ms on {point.engine}.",
        f"{point.fewer_macs:.1f}x fewer MACs, {point.parameters:,} parameters, {point.size_bytes / 1e6:.2f} MB.",
    ]
    if point.resolution:
        lines.append(f"It takes {point.resolution} inputs. Its speedup and MACs are against the original at full size.")
    if point.train_images:
        lines.append(f"{point.train_images:,} images of training, {_describe_origin(point)}.")
    if point.was_restored:
        lines.append("Its last training lowered its accuracy, so it has the weights from before that.")
    if point.disturbed:
        lines.append("The machine was busy while it was timed, so its speed is uncertain.")
    if not point.has_weights:
        lines.append("Its weights were removed, so it must be trained again before an export.")
    return lines


def _describe_origin(point: Point) -> str:
    if point.parent is not None and point.source not in ("dense", "promoted"):
        return f"including those of trial {point.parent}, which it started from"
    if point.parent is not None:
        return f"trained on from trial {point.parent}"
    return "all at once" if point.source == "promoted" else f"from the {point.source}"
