import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchvision

import layers
from spaces.architectures.registry import build_reference_network
from tests.networks import randomize_norms


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return randomize_norms(build_reference_network("cifar/resnet8", 10))


@pytest.fixture(scope="module")
def images():
    return torch.randn(12, 3, 28, 28, generator=torch.Generator().manual_seed(0)).numpy()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_outputs_do_not_depend_on_batch_size_or_thread_count(model, images, precision):
    single_threaded = layers.compile(model, images, 1, precision)
    multi_threaded = layers.compile(model, images, 3, precision)
    expected = np.concatenate([single_threaded(image[None]) for image in images])
    np.testing.assert_array_equal(single_threaded(images), expected)
    np.testing.assert_allclose(multi_threaded(images), expected, atol=1e-5)


@pytest.mark.parametrize("thread_count", [1, 2])
def test_model_is_thread_safe(model, images, thread_count):
    compiled = layers.compile(model, images, thread_count)
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda index: compiled(images[index % 12][None]), range(600)))
    np.testing.assert_array_equal(np.concatenate(outputs), np.tile(compiled(images), (50, 1)))


def test_nan_input_does_not_affect_later_calls(model, images):
    compiled = layers.compile(model, images)
    expected = compiled(images)
    assert np.isnan(compiled(np.full_like(images[:1], np.nan))).all()
    np.testing.assert_array_equal(compiled(images), expected)


def test_call_allocates_only_its_output(model, images):
    compiled = layers.compile(model, images)
    compiled(images)
    tracemalloc.start()
    outputs = compiled(images)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < outputs.nbytes + 2048  # allows small Python objects; the smallest map has 12,544 bytes


def test_resnet18_workspace_is_under_16_mb():
    assert layers.compile(torchvision.models.resnet18(), torch.randn(1, 3, 224, 224)).workspace_bytes < 16e6


def test_model_accepts_strided_arrays_tensors_and_empty_batches(model, images):
    compiled = layers.compile(model, images)
    np.testing.assert_array_equal(compiled(np.asfortranarray(images)[::-2]), compiled(images)[::-2])
    np.testing.assert_array_equal(compiled(torch.from_numpy(images)), compiled(images))
    assert compiled(images[:0]).shape == (0, 10)


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda images: images.astype(np.float64), "must be normalised float32, got float64"),
        (lambda images: images.astype(">f4"), "must be normalised float32"),
        (lambda images: images[0], r"must have shape \(N, 3, 28, 28\), got \(3, 28, 28\)"),
        (lambda images: images[:, :, :27], r"got \(12, 3, 27, 28\)"),
        (lambda images: None, "got object"),
    ],
)
def test_invalid_batch_is_rejected(model, images, make_invalid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layers.compile(model, images)(make_invalid(images))


@pytest.mark.parametrize(("name", "value"), [("threads", 0), ("threads", 1.5), ("precision", "fp16")])
def test_error_names_the_invalid_argument(model, images, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        layers.compile(model, images, **{name: value})
