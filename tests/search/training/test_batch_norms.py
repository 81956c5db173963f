import torch
from torch import nn

from search.training.batch_norms import align_batch_norms, control_norm_momentum


def create_model():
    """Return a model whose stored statistics are of other images."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8, 0.1))
    for norm in (model[1], model[4]):
        norm.running_mean.normal_()
        norm.running_var.uniform_(0.2, 3)
        norm.momentum = 0.01
    return model


def test_aligned_norms_give_the_original_outputs_in_both_modes():
    model = create_model()
    images = torch.randn(16, 3, 8, 8)
    expected = model.eval()(images)
    align_batch_norms(model, images)
    torch.testing.assert_close(model.eval()(images), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.train()(images), expected, atol=1e-4, rtol=1e-4)


def test_averaging_replaces_stale_statistics_and_restores_the_momentum():
    model = create_model().train()
    batches = torch.randn(4, 16, 3, 8, 8)
    with control_norm_momentum(model) as set_momentum:
        for step, batch in enumerate(batches, -1):
            set_momentum(step)
            model(batch)
    torch.testing.assert_close(model[1].running_mean, model[0](batches[1:].flatten(0, 1)).mean((0, 2, 3)))
    assert model[1].momentum == 0.01
