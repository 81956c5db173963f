import pytest
import torch
from torch import nn

import spaces
from spaces.transforms.dense_form import convert_to_dense
from spaces.transforms.replacement import find_family_layers


@pytest.mark.parametrize("dictionary", ["50%", "100%"])
def test_the_dense_form_of_lookups_gives_the_same_outputs(dictionary):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3, stride=2, padding=2, dilation=2),
        nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(8, 8, 1, stride=2),
        nn.Flatten(),
        nn.Linear(72, 5),
    )
    images = torch.randn(32, 4, 12, 12)
    options = {"family": "lcnn", "dictionary": dictionary, "sparsity": 0.5}
    student = spaces.apply(model, {"layers": dict.fromkeys("0124", options)}, images)
    dense = convert_to_dense(student)
    assert len(find_family_layers(student)) == 4 and not find_family_layers(dense)
    torch.testing.assert_close(dense(images), student(images), atol=1e-5, rtol=1e-4)
