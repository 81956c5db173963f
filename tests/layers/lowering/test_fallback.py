"""An unsupported model or op falls back to ONNX Runtime and logs the reason. A bug in lowering propagates."""

import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import layers
from layers.errors import InputError
from layers.lowering import fusion, onnx_fallback, tracing
from layers.lowering.interpreter import Interpreter
from layers.lowering.simulation import simulate


@pytest.fixture(autouse=True)
def capture_info_logs(caplog):
    caplog.set_level(logging.INFO, logger="layers")


@pytest.fixture
def images():
    return torch.randn(4, 3, 8, 8)


class ConvThen(nn.Module):
    """Applies `function` to the result of a convolution."""

    def __init__(self, function):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3)
        self.function = function

    def forward(self, x):
        return self.function(self.conv(x))


def build_hooked_model(layer_index, transform_output):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1))
    model[layer_index].register_forward_hook(lambda module, inputs, output: transform_output(output))
    return model


UNSUPPORTED_MODELS = {
    "control_flow": (lambda: ConvThen(lambda x: x if x.isfinite().all() else -x), "control flow"),
    "tensor_iteration": (lambda: ConvThen(lambda x: torch.stack([row + 1 for row in x])), "iterates over a tensor"),
    "fixed_batch_size": (lambda: ConvThen(lambda x: x.view(1, 108)), "invalid for input of size"),
    "integer_output": (lambda: ConvThen(lambda x: x.argmax(1)), "not a float32 batch"),
    "computed_pool_size": (lambda: ConvThen(lambda x: F.max_pool2d(x, 1 + x.size(0) // 100)), "constant ints"),
    "channels_as_first_axis": (lambda: ConvThen(lambda x: x.sum(0)), "not a float32 batch"),
    "hook_changes_values": (lambda: build_hooked_model(0, lambda x: 2 * x), "gives other results"),
    "hook_changes_channels": (lambda: build_hooked_model(2, lambda x: x[:, :2]), "unexpected shape"),
    "hook_changes_conv_size": (lambda: build_hooked_model(0, lambda x: x[:, :, :2]), "unexpected shape"),
    "hook_changes_relu_size": (lambda: build_hooked_model(1, lambda x: x[:, :, :2]), "unexpected shape"),
}


@pytest.mark.parametrize(("build_model", "reason"), UNSUPPORTED_MODELS.values(), ids=UNSUPPORTED_MODELS)
def test_unsupported_model_falls_back_and_logs_the_reason(build_model, reason, images, caplog):
    model = build_model()
    simulation = simulate(model, images)
    assert reason in simulation.lowered.tracing_error
    assert f"The whole model runs in ONNX Runtime: {simulation.lowered.tracing_error}" in caplog.messages
    torch.testing.assert_close(simulation(images[:1]), model(images[:1]))


@pytest.mark.parametrize(
    ("owner", "function_name"),
    [
        (tracing, "_simplify_graph"),
        (tracing, "_separate_padding"),
        (tracing, "_replace_squeezes"),
        (fusion, "classify_op"),
        (Interpreter, "run_conv"),
    ],
)
def test_bug_in_lowering_propagates(owner, function_name, images, monkeypatch):
    def raise_error(*args):
        raise ValueError("injected bug")

    monkeypatch.setattr(owner, function_name, raise_error)
    with pytest.raises(ValueError, match="injected bug") as raised:
        layers.compile(ConvThen(torch.relu), images)
    assert not isinstance(raised.value, InputError)


def test_fusion_rejects_an_unknown_op_kind(images, monkeypatch):
    monkeypatch.setattr(fusion, "classify_op", lambda node: "silu")
    with pytest.raises(AssertionError, match="silu"):
        simulate(nn.SiLU(), images)


def test_model_with_kernels_for_all_ops_logs_nothing(images, caplog):
    layers.compile(ConvThen(torch.relu), images)
    assert not [record for record in caplog.records if record.name.startswith("layers.lowering")]


def test_each_subgraph_logs_why_its_ops_have_no_kernel(images, caplog):
    model = nn.Sequential(
        nn.Softplus(), nn.ReLU(), nn.Conv2d(3, 3, 1), nn.MaxPool2d(2, dilation=2), nn.Conv2d(3, 3, 1), nn.Hardtanh()
    )
    simulate(model, images)
    assert caplog.messages == [
        "Subgraph _1 runs in ONNX Runtime: _0 (no kernel for Softplus), _1 (follows an op without a kernel)",
        "Subgraph _3 runs in ONNX Runtime: _3 (no kernel for MaxPool2d with these arguments)",
        "Subgraph _5 runs in ONNX Runtime: _5 (no kernel for Hardtanh with these arguments)",
    ]


def fail_export(*args):
    raise RuntimeError("unsupported op\nwith a long explanation")


def test_whole_model_export_logs_why_it_uses_the_second_exporter(images, caplog, monkeypatch):
    monkeypatch.setattr(onnx_fallback, "_export_with_dynamo", fail_export)
    assert onnx_fallback.export_onnx(ConvThen(F.softplus), images).graph.node
    assert "The dynamo ONNX exporter failed on the model: unsupported op" in caplog.messages


def test_a_model_of_direct_ops_is_exported_without_dynamo(images, caplog, monkeypatch):
    monkeypatch.setattr(onnx_fallback, "_export_with_dynamo", fail_export)
    exported = onnx_fallback.export_onnx(ConvThen(torch.relu), images)
    assert [node.op_type for node in exported.graph.node] == ["Conv", "Relu"]
    assert exported.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert not caplog.messages


def test_whole_model_export_uses_dynamo_where_torchscript_fails(images, monkeypatch):
    monkeypatch.setattr(onnx_fallback, "_export_with_torchscript", fail_export)
    assert "Relu" in [node.op_type for node in onnx_fallback.export_onnx(ConvThen(torch.relu), images).graph.node]


def test_subgraph_export_logs_why_it_uses_the_second_exporter(images, caplog, monkeypatch):
    monkeypatch.setattr(onnx_fallback, "_export_with_torchscript", fail_export)
    compiled = layers.compile(nn.Softplus(), images)
    np.testing.assert_allclose(compiled(images.numpy()), F.softplus(images), atol=1e-5)
    assert "The TorchScript ONNX exporter failed on the subgraphs, so dynamo runs: unsupported op" in caplog.messages


def test_submodule_named_squeeze_is_not_rewritten_as_a_squeeze(images):
    model = nn.Sequential()
    model.add_module("squeeze", nn.Conv2d(3, 2, 1))
    assert not simulate(model, images).lowered.tracing_error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"threads": 0}, "threads must be"),
        ({"precision": "fp16"}, "precision must be"),
        ({"images": torch.zeros(2, 3, 8, 8, dtype=torch.uint8)}, "images must be"),
        ({"images": [[1.0], [1.0, 2.0]]}, "images must be"),
        ({"model": ConvThen(lambda x: None)}, "must return one tensor"),
        ({"model": ConvThen(lambda x: x / 0)}, "not finite"),
    ],
)
def test_invalid_compile_argument_raises_input_error(arguments, message, images):
    with pytest.raises(InputError, match=message):
        layers.compile(**({"model": ConvThen(torch.relu), "images": images} | arguments))
