import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import spaces
from layers.ir.operators import OnnxSubgraph
from spaces.analysis.complexity import count_macs, count_parameters
from tests.networks import assert_engine_agrees


def fit_student(precision="fp32", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 12, 3, padding=1))
    x = torch.randn(32, 16, 6, 7)
    return spaces.apply(model, {"precision": precision, "layers": {"0": {"family": "lcnn", **options}}}, x), model, x


def test_a_full_dictionary_with_no_zeros_is_the_dense_layer():
    student, model, x = fit_student(dictionary="100%", sparsity=0)
    torch.testing.assert_close(student(x), model(x), atol=2e-3, rtol=0)


def test_macs_and_parameters_match_the_analytic_count():
    student, _, x = fit_student(dictionary=8, sparsity=0.75)
    dictionary = 8 * 16
    lookups = 12 * 8 * 9 // 4
    assert count_macs(student, x).total == (dictionary + lookups) * 6 * 7
    assert count_parameters(student) == dictionary + lookups + 12


def measure_fit_error(**options):
    student, model, x = fit_student(**options)
    return (student(x) - model(x)).norm()


def test_a_larger_dictionary_fits_better():
    assert measure_fit_error(dictionary=12, sparsity=0) < 0.7 * measure_fit_error(dictionary=4, sparsity=0)


def test_the_fit_has_a_lower_error_than_magnitude_pruning():
    model = nn.Sequential(nn.Conv2d(16, 12, 3))
    x = torch.randn(64, 16, 8, 8) + 2 * torch.randn(64, 16, 1, 1)
    student = spaces.apply(model, {"layers": {"0": {"family": "lcnn", "dictionary": "100%", "sparsity": 0.8}}}, x)
    weight = model[0].weight
    pruned = nn.functional.conv2d(x, weight * (weight.abs() > weight.abs().quantile(0.8)), model[0].bias)
    assert (student(x) - model(x)).norm() < 0.8 * (pruned - model(x)).norm()


def test_int8_keeps_and_prunes_lookups_in_blocks_of_four():
    student, _, _ = fit_student("int8", dictionary=8, sparsity=0.5, **{"lambda": 0.5})
    student[0].create_step_hook(4)(1, 0)
    nonzero_counts = student[0].lookup.weight.view(12, 2, 4, 3, 3).count_nonzero(2)
    assert set(nonzero_counts.unique().tolist()) == {0, 4}
    assert student[0].get_sparsity() > 0.55


def test_lambda_removes_the_lookups_below_twice_lambda_times_their_filters_rms():
    student, _, _ = fit_student(sparsity=0, **{"lambda": 0.2})
    weight = student[0].lookup.weight
    expected = weight.abs() >= 0.4 * weight.square().mean((1, 2, 3), keepdim=True).sqrt()
    student[0].create_step_hook(1)(1, 0)
    assert torch.equal(weight != 0, expected)


def test_a_dictionary_larger_than_the_input_is_rejected():
    with pytest.raises(ValueError, match=r"layers\.0\.dictionary: must be at most the layer's 16 input channels"):
        fit_student(dictionary=17)


def build_random_layer(**options):
    model = nn.Sequential(nn.Conv2d(16, 12, 3, padding=1))
    x = torch.randn(4, 16, 6, 7)
    return spaces.apply(model, {"layers": {"0": {"family": "lcnn", **options}}}, x, start="scratch")[0], x


def test_top_s_keeps_the_s_largest_for_each_filter_and_position():
    layer, _ = build_random_layer(dictionary=24, s=3)
    dense = nn.init.normal_(layer.lookup.weight).detach().clone()
    layer.create_step_hook(1)(1, 1)
    third_largest = dense.abs().sort(1, descending=True).values[:, 2:3]
    assert torch.equal(layer.lookup.weight, dense * (dense.abs() >= third_largest))


def test_a_top_s_fit_has_s_lookups_everywhere():
    student, _, _ = fit_student(dictionary=8, s=2)
    assert (student[0].lookup.weight.count_nonzero(1) == 2).all()


def test_entries_within_the_papers_threshold_become_zero_and_stay_so():
    layer, _ = build_random_layer(dictionary=8, epsilon=0.5)
    weight = layer.lookup.weight
    create_step_hook = layer.create_step_hook(1)
    expected = weight.abs() > 0.5 * (2 / (8 * 9 + 12 * 9)) ** 0.5
    create_step_hook(1, 1)
    nn.init.ones_(weight)
    create_step_hook(1, 1)
    assert torch.equal(weight != 0, expected)
    assert 0.3 < layer.get_sparsity() < 0.46


def test_the_papers_penalty_is_lambda_times_the_threshold_times_the_l1_norm():
    layer, _ = build_random_layer(dictionary=8, epsilon=0.01, **{"lambda": 0.3})
    layer.compute_penalty().backward()
    weight = layer.lookup.weight
    torch.testing.assert_close(weight.grad, 0.3 * 0.01 * (2 / 180) ** 0.5 * weight.sign(), atol=1e-9, rtol=1e-5)


@given(st.floats(0, 1), st.integers(1, 20))
def test_lookups_convert_both_ways_without_loss(sparsity, row_count):
    layer, _ = build_random_layer(dictionary=row_count)
    other, _ = build_random_layer(dictionary=row_count)
    layer.lookup.weight.data *= torch.rand_like(layer.lookup.weight) > sparsity
    other.set_lookups(*layer.lookups())
    assert torch.equal(other.lookup.weight, layer.lookup.weight)


def test_indices_and_coefficients_build_the_papers_filters():
    layer, x = build_random_layer(dictionary=8, s=2)
    indices, coefficients = layer.lookups()
    assert indices.shape == (12, 2, 3, 3)
    filters = (coefficients[..., None] * layer.dictionary.weight[indices, :, 0, 0]).sum(1).permute(0, 3, 1, 2)
    torch.testing.assert_close(layer(x), nn.functional.conv2d(x, filters, padding=1), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match=r"indices must be in \[0, 8\)"):
        layer.set_lookups(indices + 8, coefficients)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_linear_layers_and_the_stem_support_lookups(precision):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 20), nn.ReLU(), nn.Linear(20, 5))
    configs = {"0": {"dictionary": 3, "s": 3}, "3": {"dictionary": 24, "sparsity": 0.25}, "5": {"dictionary": "100%"}}
    plan = {"layers": {name: {"family": "lcnn", "sparsity": 0} | config for name, config in configs.items()}}
    x = torch.randn(512, 3, 5, 5)
    student = spaces.apply(model, plan, x)
    assert (student(x) - model(x)).square().mean() < 0.1 * model(x).var()
    assert count_macs(student, x).total == 3 * 3 * 25 + 8 * 27 * 9 + 72 * 24 + 24 * 20 * 3 // 4 + 20 * 5
    compiled = assert_engine_agrees(student, x[:8], precision)
    assert not any(isinstance(node, OnnxSubgraph) for node in compiled.graph.nodes)
