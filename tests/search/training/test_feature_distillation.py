import pytest
import torch
import torchvision

import spaces
from layers.modules.state import copy_model
from search.training.feature_distillation import FeatureDistiller, find_shared_stages

SHAPE = (3, 64, 64)
STAGES = ["layer1", "layer2", "layer3", "layer4"]


@pytest.fixture(scope="module")
def teacher():
    torch.manual_seed(0)
    return torchvision.models.resnet18(num_classes=4).eval()


def test_each_stage_is_compared_at_its_end_unless_the_student_is_narrower(teacher):
    assert find_shared_stages(teacher, copy_model(teacher), SHAPE) == STAGES
    names = ("layer4.0.conv2", "layer4.1.conv2", "layer4.0.downsample.0")
    plan = {"layers": {name: {"family": "dense", "width": 64} for name in names}}
    assert find_shared_stages(teacher, spaces.apply(teacher, plan, torch.randn(4, *SHAPE)), SHAPE) == []


def test_the_error_is_relative_to_the_teachers_map_on_the_same_images(teacher):
    student = copy_model(teacher)
    student.layer4.register_forward_hook(lambda _module, _inputs, output: 3 * output)
    distiller = FeatureDistiller(teacher, student, STAGES)
    images = torch.randn(2, *SHAPE)
    with distiller.record_student_maps():
        student(images)
    outputs, maps = distiller.run_teacher(images)
    error = distiller.compute_error(maps)
    assert error.item() == pytest.approx((3 - 1) ** 2 / len(STAGES), rel=0.05)
    torch.testing.assert_close(outputs, teacher(images), atol=0.1, rtol=0.05)
    error.backward()
    assert student.conv1.weight.grad.any() and teacher.conv1.weight.grad is None
