"""Writes a model's weights as popular training scripts do. Each function returns the file that it wrote."""

import argparse
from collections import defaultdict

import torch
from safetensors.torch import save_file
from torch.optim.swa_utils import AveragedModel


def _save(contents, directory, name="weights.pt"):
    torch.save(contents, directory / name)
    return directory / name


def save_state_dict(model, directory):
    return _save(model.state_dict(), directory)


def save_data_parallel(model, directory):
    return _save({"net": torch.nn.DataParallel(model).state_dict(), "acc": 91.5, "epoch": 3}, directory, "ckpt.pth")


def save_lightning(model, directory):
    state = {f"model.{key}": tensor for key, tensor in model.state_dict().items()}
    state["criterion.weight"] = torch.ones(3)
    contents = {"state_dict": state, "pytorch-lightning_version": "2.4.0", "hyper_parameters": {"lr": 0.01}}
    return _save(contents, directory, "epoch=3-step=40.ckpt")


def save_averaged_model(model, directory):
    return _save(AveragedModel(model).state_dict(), directory)


def save_with_thop_counters(model, directory):
    state = model.state_dict()
    for name, _ in model.named_modules():
        for counter in ("total_ops", "total_params"):
            state[f"{name}.{counter}".lstrip(".")] = torch.zeros(1, dtype=torch.float64)
    return _save(state, directory)


def save_half_precision(model, directory):
    """Also round the model's own weights, so that it is the model in the file."""
    path = _save(model.half().state_dict(), directory)
    model.float()
    return path


def save_safetensors(model, directory):
    save_file(model.state_dict(), directory / "model.safetensors")
    return directory / "model.safetensors"


def save_training_state(model, directory):
    contents = {
        "model_state_dict": model.state_dict(),
        "optimizer_state_dict": torch.optim.Adam(model.parameters()).state_dict(),
        "args": argparse.Namespace(lr=0.01),
        "history": defaultdict(list, loss=[1.0, 0.5]),
    }
    return _save(contents, directory, "checkpoint.tar")


def save_compiled(model, directory):
    return _save({f"_orig_mod.{key}": tensor for key, tensor in model.state_dict().items()}, directory)
