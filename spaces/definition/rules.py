"""The rules of a space as a study file writes them. They are validated here without a model."""

import glob
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from layers.error_context import error_key, map_problems
from layers.errors import InputError, Problem
from layers.families import DENSE, FAMILIES
from layers.options import StrictModel, suggest_match
from spaces.analysis.layer_info import LayerInfo
from spaces.definition.distributions import Distribution, read_distribution
from spaces.definition.plan import Plan, WidthOption
from spaces.definition.presets import PRESETS, get_preset_family

GROUPINGS = ("layer", "block", "stage", "all")
_COMMON_KEYS = ("layers", "preset", "per", "width")


@dataclass(frozen=True)
class Rule:
    patterns: tuple[str, ...]
    per: str
    families: dict[str, dict[str, Distribution]]
    width: Distribution | None = None
    preset: str | None = None  # if set, it selects the layers and supplies its family's other options


def read_rules(raw_rules: list[dict[str, Any]]) -> list[Rule]:
    rules = []
    for index, raw in enumerate(raw_rules):
        with error_key(f"space[{index}]"):
            rules.append(_read_rule(raw))
    return rules


def _read_rule(raw: dict[str, Any]) -> Rule:
    raw_patterns = raw.get("layers")
    raw_families = {key: value for key, value in raw.items() if key not in _COMMON_KEYS}
    preset = raw.get("preset")
    if preset is not None:
        if not isinstance(preset, str) or preset not in PRESETS:
            raise InputError(f"{preset} is not a preset. {suggest_match(preset, PRESETS)}", key="preset")
        if raw_patterns is not None:
            raise InputError("chooses its own layers, so the rule takes no `layers`.", key="preset")
        raw_patterns = "*"
        raw_families = {get_preset_family(preset): {}} | raw_families

    width = None
    if "width" in raw:
        with error_key("width"):
            width = read_distribution(raw["width"], partial(_parse_option, WidthOption, "width"))
        raw_families = raw_families or {DENSE: {}}
    families = {}
    for family, raw_options in raw_families.items():
        with error_key(str(family)):
            families[family] = _read_options(_get_options_class(family), raw_options)

    patterns = _read_patterns(raw_patterns)
    per = raw.get("per", "layer")
    if per not in GROUPINGS:
        raise InputError(f"must be one of {', '.join(GROUPINGS)}, got {per}.", key="per")
    if not families:
        raise InputError(f"must name at least one of {', '.join([DENSE, *FAMILIES])}.")
    return Rule(patterns, per, families, width, preset)


def _read_patterns(raw: Any) -> tuple[str, ...]:
    patterns = raw if isinstance(raw, list) else [raw]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        message = f'must be a quoted pattern such as "layer*.conv*", or a list of them, got {raw}.'
        raise InputError(message, key="layers")
    return tuple(patterns)


def _get_options_class(family: str) -> type[StrictModel]:
    if family == DENSE:
        return StrictModel
    if family not in FAMILIES:
        raise InputError(f"is not a known key. {suggest_match(family, [*_COMMON_KEYS, DENSE, *FAMILIES])}")
    return FAMILIES[family].Options


def _read_options(options_class: type[StrictModel], raw: Any) -> dict[str, Distribution]:
    if raw is None:
        return {}
    if not isinstance(raw, dict):
        raise InputError(f"must be a mapping of options, or {{}}, got {raw}.")
    distributions = {}
    for option, raw_distribution in raw.items():
        with error_key(str(option)):
            if option not in options_class.get_key_names():
                raise InputError(f"is not a known key. {suggest_match(option, options_class.get_key_names())}")
            distributions[option] = read_distribution(raw_distribution, partial(_parse_option, options_class, option))
    return distributions


def _parse_option(options_class: type[StrictModel], option: str, value: Any) -> Any:
    """Return one option's value in its canonical form. An error omits the option's key, which the caller adds."""

    def remove_key(problem: Problem) -> Problem:
        return replace(problem, key="") if problem.key == option else problem

    with map_problems(remove_key):
        return options_class.model_validate({option: value}).get_value(option)


def expand_preset(rule: Rule, layer_infos: dict[str, LayerInfo]) -> list[Rule]:
    """Return a preset's rule as plain rules for one network, and any other rule unchanged."""
    if not rule.preset:
        return [rule]
    family = get_preset_family(rule.preset)
    rules = []
    for infos, options in PRESETS[rule.preset](list(layer_infos.values())):
        patterns = tuple(glob.escape(info.name) for info in infos if not info.get_unsupported_reason(rule.families))
        if patterns:
            distributions = _read_options(FAMILIES[family].Options, options) | rule.families[family]
            families = rule.families | {family: distributions}
            rules.append(replace(rule, patterns=patterns, families=families, preset=None))
    if not rules:
        raise InputError(f"{rule.preset} finds no layer that it is meant for in this model.")
    return rules


def convert_plan_to_rules(plan: Plan) -> list[dict[str, Any]]:
    """Return the rules, in a study's syntax, of a space whose only point has this plan's layers."""
    rules = []
    for name, options in plan.as_dict()["layers"].items():
        family = options.pop("family")
        rule: dict[str, Any] = {"layers": glob.escape(name)}
        if "width" in options:
            rule["width"] = options.pop("width")
        rule[family] = options
        rules.append(rule)
    return rules
