import pytest
import torch

import search
import spaces
from spaces.transforms.replacement import find_family_layers


def build_lookup_network(name, x, classes=10, **options):
    model = spaces.network(name, classes, width=4)
    layers = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Conv2d | torch.nn.Linear)]
    plan = {"layers": dict.fromkeys(layers, {"family": "lcnn", "dictionary": 6, "s": 2} | options)}
    return spaces.apply(model, plan, x, seed=len(layers), start="scratch")


def find_changed_keys(old_state, model):
    return {name for name, value in model.state_dict().items() if not torch.equal(value, old_state[name])}


def test_resnet_10s_dictionaries_transfer_to_resnet_18_and_stay_frozen():
    x = torch.randn(16, 3, 8, 8)
    small = build_lookup_network("cifar/resnet10", x)
    large = build_lookup_network("cifar/resnet18", x)
    assert spaces.transfer(large, small) == list(find_family_layers(large))
    search.learn(large, x, torch.arange(16) % 10, 32, batch=16)
    for stage in ("layer2", "layer4"):
        source = small.get_submodule(stage)[0]
        for name, origin in (("0.conv1", source.conv1), ("1.conv1", source.conv2), ("1.conv2", source.conv2)):
            assert torch.equal(large.get_submodule(f"{stage}.{name}").dictionary.weight, origin.dictionary.weight)
    with pytest.raises(ValueError, match="for 3 channels have 6 rows, and conv1 has 5"):
        spaces.transfer(build_lookup_network("cifar/resnet18", x, dictionary=5), small)


def test_few_shot_trains_only_old_coefficients_and_the_new_classifiers_lookups():
    x = torch.randn(6, 3, 8, 8)
    trained = build_lookup_network("cifar/resnet8", x)
    student = spaces.few_shot(trained, 3, x)
    old_state = {name: value.clone() for name, value in student.state_dict().items()}
    search.learn(student, x, torch.arange(6) % 3, 120, batch=6, old_rate=0.1, learning_rate=1)
    expected = {f"{name}.lookup.coefficients" for name in find_family_layers(student)} | {"fc.lookup.bias"}
    assert expected <= find_changed_keys(old_state, student) <= expected | {"fc.lookup.indices"}
    assert student(x).shape == (6, 3)
    assert trained(x).shape == (6, 10)
    assert torch.equal(student.fc.dictionary.weight, trained.fc.dictionary.weight)


def test_old_rate_scales_the_learning_rate_of_all_layers_but_the_head():
    x = torch.randn(6, 3, 8, 8)
    step_norms = []
    original = spaces.network("cifar/resnet8")
    for old_rate in (0.1, 0.5):
        student = spaces.few_shot(original, 3, x)
        initial_head = student.fc.weight.clone()
        search.learn(student, x, torch.arange(6) % 3, 6, batch=6, old_rate=old_rate, optimiser="sgd")
        body_step = (student.conv1.weight - original.conv1.weight).norm()
        head_step = (student.fc.weight - initial_head).norm()
        step_norms.append(torch.stack([body_step, head_step]))
    assert (step_norms[1] / step_norms[0]).tolist() == pytest.approx([5, 1], rel=0.01)
