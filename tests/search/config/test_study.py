import json
from pathlib import Path

import jsonschema
import pytest
import yaml

import search
from layers.errors import InputError
from search.config.loader import read_study
from tests.search.conftest import TINY, invoke_command, run_command, write_file

ROOT = Path(__file__).parents[3]
STUDIES = sorted((ROOT / "studies").glob("*.yaml"))
TEXT = TINY.read_text()


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("0.03", "3e-2").encode(),
    ],
)
def test_encoding_line_endings_and_number_format_do_not_change_a_study(content, tmp_path):
    (tmp_path / "study.yaml").write_bytes(content)
    assert read_study(tmp_path / "study.yaml").settings == read_study(TINY).settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a mapping with the keys model and data"),
        (TEXT + "seed: 1\nseed: 2\n", "line 15 repeats the key seed of line 14"),
        (TEXT + "\tseed: 1\n", "line 14 has a tab"),
        (TEXT + "traget: {}\n", r"line 14: traget: is not a known key\. Did you mean target\?"),
        (TEXT.replace("size: 16", "size: 2"), r"data\.size: must be a side from 8 to 1024 pixels, .* got 2"),
        (TEXT.replace("layer*", "stage*"), r"line \d: space\[0\]\.layers: .* matches nothing"),
        (TEXT.replace("model: ", "model:\n  name:\N{NO-BREAK SPACE}x #"), "line 2 has a no-break space"),
        (TEXT + "sampler: 1e3\n", "line 14: sampler: must be 'tpe'"),
        (TEXT.replace("trials: 5", "time: 10"), r"budget\.time: must be a time .* got 10"),
        (TEXT.replace("resnet8", "resnet9"), r"model\.arguments\.depth: must be 2 more .* got 9"),
        (TEXT.replace("cifar/resnet8", "timm/resnet18.a1_in1"), r"Did you mean resnet18\.a1_in1k"),
        (TEXT + "seed: !!python/object/apply:os.getpid []\n", "not valid YAML"),
        (TEXT + "seed: !!int many\n", "not valid YAML"),
        ("a: " + "[" * 5000 + "]" * 5000, "nests more than 20 deep"),
        ("a: &a [*a]", "nests more than 20 deep"),
        ("#" * 300_000, "at most 262,144 bytes"),
    ],
    ids=lambda text: text[-24:],
)
def test_an_invalid_study_is_rejected_before_anything_is_written(text, message, tmp_path):
    (tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"study\.yaml: .*{message}"):
        search.run(tmp_path / "study.yaml", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (
            "model: {name: a, arguments: {b: {choices: [[1]]}}}",
            "model.arguments.b: must be a number or a word, got [1].",
        ),
        ("model: {name: a, weights: w.pt, arguments: {b: {min: 1, max: 2}}}", "model.weights: fit one architecture"),
        ("data: {name: a, crop: 2}", "data.crop: must be the fraction of the image that is kept"),
        ("data: {name: a, mean: 0.5}", "data: needs both mean and std"),
        ("task: {metric: a.py:b}", "task: needs both a metric and"),
        ("train: {start: few-shot}", "train.source: is required for few-shot learning"),
        ("train: {source: exported}", "train.source: needs `start: scratch`"),
        ("train: {temperature: {min: 1, mxa: 2}}", "train.temperature.mxa: is not a known key. Did you mean max?"),
        ("train: {learning_rate: [0.1, 11]}", "train.learning_rate: must be less than or equal to 10, got 11."),
        ("goal: {constraints: {size: {max: 0}}}", "goal.constraints.size.max: must be a size such as"),
        ("budget: {patience: 5}", "budget.patience: must be a time above zero"),
        ("budget: {stall_timeout: 5s}", "budget.stall_timeout: is not a known key"),
    ],
)
def test_a_validation_error_has_the_file_the_line_and_the_key(tmp_path, section, expected):
    other_sections = [f"{key}: a" for key in ("model", "data") if not section.startswith(key)]
    path = write_file(tmp_path, "\n".join(["# a comment", section, *other_sections]))
    with pytest.raises(InputError) as raised:
        read_study(path)
    assert str(raised.value).startswith(f"{path}: line 2: {expected}")
    assert raised.value.key == expected.partition(": ")[0]


def test_the_stall_timeout_is_read_and_dumped_as_patience():
    config = read_study(TINY, ["budget.patience=42s"]).settings
    assert config.budget.stall_timeout == 42
    for budget in (config.budget.model_dump(), config.model_dump(mode="json")["budget"]):
        assert budget["patience"] == 42 and "stall_timeout" not in budget


def test_the_published_schema_is_current_and_accepts_only_valid_studies():
    schema = json.loads((ROOT / "docs" / "study.schema.json").read_text())
    assert schema == json.loads(invoke_command("schema"))
    validator = jsonschema.Draft202012Validator(schema)
    for path in (*STUDIES, TINY):
        validator.validate(yaml.safe_load(path.read_text()))
    for invalid_text in (TEXT + "traget: {}", TEXT.replace("dictionary", "dictionry"), TEXT + "sampler: best"):
        assert not validator.is_valid(yaml.safe_load(invalid_text))


def test_the_command_prints_an_error_as_one_line():
    result = run_command("run", TINY, "--set", "space[0].lcnn.sparsity=90")
    message = "space[0].lcnn.sparsity: must be a fraction of zeros in [0, 1), got 90. Did you mean 0.9 or 90%?"
    assert (result.returncode, result.stdout, result.stderr) == (1, "", f"{TINY}: {message}\n")


def test_an_unreachable_hub_suggests_the_offline_example(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
    result = run_command("run", TINY, "--set", "model.name=timm/resnet18.a1_in1k", cwd=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "could not be fetched from huggingface.co" in result.stderr and "search init offline" in result.stderr


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_init_writes_a_study_that_is_valid_and_overwrites_nothing(path, tmp_path):
    needs_download = "torchvision/CIFAR10" in path.read_text("utf-8")
    overrides = ["data.name=fashion-sample"] if needs_download else []
    report = search.check(search.init(path.stem, tmp_path), overrides)
    assert sum(layer["macs"] for layer in report["layers"]) == pytest.approx(report["macs"], rel=5e-3)
    families = {family for group in report["groups"].values() for family in group}
    expected_families = {"lcnn": {"lcnn"}, "lccl": {"lccl"}, "lbcnn": set()}
    assert families >= expected_families.get(path.stem, {"dense", "lcnn", "lbc", "lccl"})
    assert bool(report["arguments"]) == (path.stem == "lbcnn")
    with pytest.raises(InputError, match="already exists"):
        search.init(path.stem, tmp_path)
