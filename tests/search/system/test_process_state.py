import logging
import random

import numpy as np
import pytest
import torch

import search
from search.config.loader import read_study
from search.config.model_factory import build_model
from search.system.process_state import preserve_torch_flags
from tests.search.conftest import TINY, write_file

STATEMENTS = [
    'torch.backends.cudnn.conv.fp32_precision = "ieee"',
    'torch.backends.cuda.matmul.fp32_precision = "tf32"',
    'torch.backends.mkldnn.conv.fp32_precision = "bf16"',
    'torch.backends.fp32_precision = "tf32"',
    "torch.backends.cudnn.allow_tf32 = False",
    'torch.set_float32_matmul_precision("medium")',
    "torch.set_default_dtype(torch.float64)",
    "torch.set_grad_enabled(False)",
    "torch.set_num_threads(3)",
    "torch.use_deterministic_algorithms(True)",
    "torch.autograd.set_detect_anomaly(True)",
    "torch.backends.mkldnn.enabled = False",
]


def read_flags():
    backends = torch.backends
    operators = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul, backends)
    return [
        *(operator.fp32_precision for operator in operators),
        torch.ones(1).dtype,
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
        backends.mkldnn.enabled,
    ]


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw_numbers():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("statement", STATEMENTS)
def test_global_flags_that_a_model_file_sets_are_restored(tmp_path, statement):
    write_file(tmp_path, f"import torch\n{statement}\ndef build():\n    return torch.nn.Conv2d(3, 4, 1)", "net.py")
    study = read_study(write_file(tmp_path, "model: net.py:build\ndata: fashion-sample"))
    expected = read_flags()
    model = build_model(study.settings, study.project)
    assert read_flags() == expected
    # Torch's exporter reads these, and they raise while the two TF32 interfaces disagree.
    assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (True, "highest")
    model(torch.ones(1, 3, 2, 2)).sum().backward()


@pytest.mark.parametrize("statement", STATEMENTS)
def test_the_callers_flags_are_restored_and_do_not_reach_the_library(monkeypatch, statement):
    def check_study(*_):
        assert (torch.ones(1).dtype, torch.is_grad_enabled()) == (torch.float32, True)
        assert (torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (True, "highest")

    monkeypatch.setattr("search.pipeline.dry_run.check_study", check_study)
    with preserve_torch_flags():
        exec(statement)
        expected = read_flags()
        search.check(TINY)
        assert read_flags() == expected


@pytest.mark.parametrize(
    ("implementation", "call"),
    [
        ("search.pipeline.runner.run_study", lambda: search.run(TINY)),
        ("search.pipeline.runner.train_longer", lambda: search.train("run", 1)),
        ("search.pipeline.dry_run.check_study", lambda: search.check(TINY)),
        ("search.deployment.benchmark.benchmark_directory", lambda: search.bench("run")),
        ("search.training.standalone.create_in_memory_split", lambda: search.learn(None, None, None, 1)),
    ],
)
def test_threads_and_generators_are_restored_even_after_an_error(monkeypatch, implementation, call):
    def change_state(*_, **__):
        torch.set_num_threads(5)
        seed_generators(99)
        raise KeyboardInterrupt

    monkeypatch.setattr(implementation, change_state)
    seed_generators(7)
    expected = draw_numbers(), torch.get_num_threads(), logging.getLogger("optuna").level
    seed_generators(7)
    with pytest.raises(KeyboardInterrupt):
        call()
    assert (draw_numbers(), torch.get_num_threads(), logging.getLogger("optuna").level) == expected
