"""`export` and `bench` with an engine that kills its process."""

import layers
import search
from layers.engine.model import Model
from search.cli.deployment_output import print_export
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from tests.search.in_process_check import patch_check_process
from tests.search.synthetic_runs import read_measurement

INT8_TRIAL = 1


def test_export_and_bench_continue_on_the_other_engines(format_2_sample, inject_engine_fault, capsys):
    run = RunDirectory(format_2_sample / "run")
    TrialStore(run).replace_measurements({INT8_TRIAL: read_measurement(run, INT8_TRIAL, engine="openvino")})
    inject_engine_fault("segfault", "2")
    directory = format_2_sample / "crashing"
    with patch_check_process():
        manifest = search.export(run.path, directory, trial=INT8_TRIAL)[directory]
    assert list(manifest["checked"]["model.onnx"]) == ["onnxruntime"]
    assert (manifest["measured"]["engine"], manifest["measured"]["test_accuracy"]) == ("convsearch", 100)
    assert isinstance(layers.load(directory), Model)
    print_export(directory, manifest)
    assert capsys.readouterr().out.count("openvino crashed with SIGSEGV on model.onnx of trial 1") == 1

    report = search.bench(directory)
    assert {timing["engine"] for timing in report["timings"]} == {"convsearch", "onnxruntime"}
    assert [failure["model"] for failure in report["engine_failures"]] == ["engine.safetensors", "model.onnx"]
