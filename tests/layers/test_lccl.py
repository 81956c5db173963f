import copy

import numba
import pytest
import torch
from torch import nn

import layers
import spaces
from layers.engine.codegen.descriptor import read_descriptor
from layers.engine.codegen.intrinsics import write_int
from layers.ir.operators import OnnxSubgraph
from layers.modules.state import forward_hooks
from spaces.analysis.complexity import count_macs
from spaces.transforms.replacement import find_family_layers
from tests.networks import assert_engine_agrees, build_fitted_student, randomize_norms


def build_gated_layer(channels=32, size=12, **options):
    model = randomize_norms(nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)))
    x = torch.randn(8, channels, size, size)
    return build_fitted_student(model, {"0": {"family": "lccl", **options}}, x), x


def compute_gate(layer, x):
    return layer.activation(layer.norm(layer.cheap(x)))


def test_a_closed_pixel_holds_the_shift_of_the_norm_that_follows():
    student, x = build_gated_layer(sparsity=0.5)
    closed = compute_gate(student[0], x)[:, 0] == 0
    result = torch.from_numpy(layers.compile(student, x)(x.numpy())).permute(0, 2, 3, 1)[closed]
    assert len(result) > 400
    torch.testing.assert_close(result, student[1](torch.zeros(1, 32, 1, 1)).flatten().expand_as(result))


@pytest.mark.parametrize(("gate", "gate_macs"), [("shared", 32 * 9), ("pointwise", 32 * 32)])
def test_macs_are_those_of_the_gate_and_of_the_open_outputs(gate, gate_macs):
    student, x = build_gated_layer(gate=gate, sparsity=0.7)
    density = float((compute_gate(student[0], x) > 0).float().mean())
    assert count_macs(student, x).total == pytest.approx((gate_macs + density * 32 * 32 * 9) * 144, abs=2)


@pytest.mark.parametrize(("gate", "sparsity", "kernel"), [("shared", 0.5, "channel"), ("pointwise", 0.9, "value")])
def test_the_engine_selects_a_kernel_that_skips_closed_gates(gate, sparsity, kernel):
    student, x = build_gated_layer(128, 14, gate=gate, sparsity=sparsity)
    step = layers.compile(student, x).profile(x.numpy(), repeats=1)[-2][0]
    assert step.kernel.startswith(kernel)
    assert step.macs == pytest.approx((1 - sparsity) * 128 * 128 * 9 * 196, rel=0.1)


def test_gates_start_open():
    model = nn.Sequential(nn.Conv2d(8, 8, 3))
    x = torch.randn(8, 8, 9, 9)
    student = spaces.apply(model, {"layers": {"0": {"family": "lccl", "sparsity": 0.9}}}, x)
    assert (compute_gate(student[0], x) > 0).all()


def test_only_the_papers_activation_lets_a_gate_exceed_one():
    maxima = {}
    for activation in ("capped", "relu"):
        student, x = build_gated_layer(activation=activation)
        maxima[activation] = compute_gate(student[0], x).max()
    assert maxima["capped"] == 1 < maxima["relu"]


def test_a_pointwise_gate_on_a_shrinking_layer_is_rejected():
    plan = {"layers": {"0": {"family": "lccl", "gate": "pointwise"}}}
    with pytest.raises(ValueError, match="pointwise needs a layer whose padding keeps"):
        spaces.apply(nn.Sequential(nn.Conv2d(4, 4, 3)), plan, torch.randn(2, 4, 8, 8))


def compute_with_loops(layer, image):
    """Return the layer's output from plain loops that skip closed gates, and their number of multiplications."""
    patches = nn.functional.unfold(image[None], 3, padding=1)[0].T
    result = torch.zeros(layer.conv.out_channels, len(patches))
    product_count = 0
    for pixel, patch in enumerate(patches):
        gate_input = patch if layer.options.gate == "shared" else patch[4::9]
        cheap = layer.cheap.weight.flatten(1) * gate_input
        gate = layer.activation(layer.norm(cheap.sum(1).view(1, -1, 1, 1))).flatten().expand(len(result))
        product_count += cheap.numel()
        for channel in gate.nonzero()[:, 0]:
            terms = layer.conv.weight[channel].flatten() * patch
            result[channel, pixel] = gate[channel] * (terms.sum() + layer.conv.bias[channel])
            product_count += terms.numel()
    return result, product_count


@pytest.mark.parametrize(("gate", "overhead"), [("shared", 1 / 10), ("pointwise", 1 / 9)])
def test_the_saving_formula_matches_the_work_that_is_done(gate, overhead):
    model = nn.Sequential(nn.Conv2d(6, 10, 3, padding=1))
    x = torch.randn(8, 6, 7, 7)
    student = build_fitted_student(model, {"0": {"family": "lccl", "gate": gate, "sparsity": 0.6}}, x)
    result, product_count = compute_with_loops(student[0], x[0])
    torch.testing.assert_close(result, student(x[:1])[0].flatten(1), atol=1e-5, rtol=0)
    density = float((compute_gate(student[0], x[:1]) > 0).double().mean())
    assert 1 - product_count / count_macs(model, x).total == pytest.approx(1 - (overhead + density))
    assert count_macs(student, x[:1]).total == product_count


def build_gated_resnet(x, first="after", second="after", name="cifar/preact-resnet8", start="scratch", **options):
    model = randomize_norms(spaces.network(name))
    plan = spaces.preset("lccl-resnet", model, x, **options)
    for layer, config in plan["layers"].items():
        config["reads"] = first if layer.endswith("conv1") else second
    return spaces.apply(model, plan, x, start=start)


@pytest.mark.parametrize("first", ["after", "before"])
@pytest.mark.parametrize("second", ["after", "before"])
def test_a_gate_reads_before_or_after_the_blocks_norm(first, second):
    x = torch.randn(4, 3, 12, 12)
    student = copy.deepcopy(build_gated_resnet(x, first, second, norm="learned"))
    module_inputs = {}
    block = student.layer2[0]
    for module in block.modules():
        module.register_forward_pre_hook(lambda module, inputs: module_inputs.update({module: inputs[0]}))
    student(x)
    for reads, norm, layer in ((first, block.bn1, block.conv1), (second, block.bn2, block.conv2)):
        assert module_inputs[layer.cheap] is module_inputs[norm if reads == "before" else layer]
    compiled = assert_engine_agrees(build_gated_resnet(x, first, second, norm="learned"), x, "fp32")
    assert not any(isinstance(node, OnnxSubgraph) for node in compiled.graph.nodes)


@pytest.mark.parametrize("options", [{"first": "before"}, {"norm": "none"}, {"norm": "learned"}])
def test_every_kind_of_gate_is_fitted_open(options):
    x = torch.randn(16, 3, 12, 12)
    student = build_gated_resnet(x, start="fitted", **options)
    student(x)
    assert [layer.get_sparsity() for layer in find_family_layers(student).values()] == [0] * 6


def test_reading_before_needs_a_preceding_norm():
    with pytest.raises(ValueError, match=r"layer2\.0\.conv1\.reads: before needs a layer"):
        build_gated_resnet(torch.randn(2, 3, 8, 8), "before", name="cifar/resnet8")


def test_the_penalty_is_the_papers_for_each_image():
    student, x = build_gated_layer(norm="learned", l1=0.01, l2=0.2)
    student.train()(x)
    penalty = student[0].compute_penalty()
    gates = compute_gate(student[0], x)
    torch.testing.assert_close(penalty, sum(0.2 * gate.norm() + 0.01 * gate.sum() for gate in gates) / len(x))


@pytest.mark.parametrize(("precision", "threads"), [("fp32", 1), ("int8", 1), ("fp32", 2)])
@pytest.mark.parametrize("name", ["cifar/preact-resnet8", "cifar/resnet8"])
@pytest.mark.parametrize("gate", ["shared", "pointwise"])
def test_a_block_whose_gate_is_all_closed_adds_a_constant(precision, threads, name, gate):
    x = torch.randn(6, 3, 10, 10) * torch.tensor([0, 3, 0, 0, 3, 3]).view(-1, 1, 1, 1)
    student = build_gated_resnet(x, name=name, norm="learned", gate=gate)

    def close_gate(norm, _, scores):
        norm.bias.data -= scores.amax((0, 2, 3)) + 0.1

    for layer in (student.layer1[0].conv1, student.layer2[0].conv1):
        with forward_hooks([layer.norm], close_gate):
            student(x[:1])
        for image, is_blank in zip(x[:2].split(1), (True, False), strict=True):
            student(image)
            assert (layer.get_sparsity() == 1) == is_blank
    assert_engine_agrees(student, x, precision, threads)


def test_nothing_is_computed_in_a_closed_block():
    x = torch.randn(1, 3, 10, 10)
    student = build_gated_resnet(x, norm="learned")
    student.layer3[0].conv1.norm.bias.data.fill_(-1000)
    compiled = layers.compile(student, x)
    replaced_names = []

    @numba.cfunc(numba.void(*[numba.int64] * 3))
    def write_nan(op_address, memory, scratch):
        write_int(memory + read_descriptor(op_address).target, 0x7FC00000)

    expected = compiled(x.numpy())
    for step, ops in zip(compiled._program.steps, compiled._program.table, strict=True):
        if step.node.name.startswith("layer3.0.conv2") and step.kernel != "constant":
            ops["kernel"] = write_nan.address
            replaced_names.append(step.node.name)
    assert set(replaced_names) == {"layer3.0.conv2.cheap", "layer3.0.conv2.conv"}
    assert (compiled(x.numpy()) == expected).all()
