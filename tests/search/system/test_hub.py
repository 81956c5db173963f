"""Downloads of pretrained weights, from a mock of the hub on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants, file_download

from layers.errors import InputError
from search.config.loader import read_study
from search.config.model_factory import build_model
from tests.search.conftest import write_file

MODEL = "test_resnet.r160_in1k"
USER_MODEL = f"""
import timm

def build():
    return timm.create_model("{MODEL}", pretrained=True)
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_count += 1
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", "1" * 40)
        self.send_header("ETag", '"weights"')
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.state = timm.create_model(MODEL).state_dict()
    server.content = safetensors.torch.save(server.state)
    server.status = 200
    server.request_count = 0
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
        constants.ENDPOINT, f"http://127.0.0.1:{server.server_port}"
    )
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1_500_000_000)
    yield server
    server.shutdown()
    server.server_close()


def download_model(directory, name=f"timm/{MODEL}"):
    write_file(directory, USER_MODEL, "net.py")
    study = read_study(write_file(directory, f"model: {name}\ndata: fashion-sample"))
    return build_model(study.settings, study.project, download=True)


@pytest.mark.parametrize("name", [f"timm/{MODEL}", "net.py:build"])
def test_weights_download_despite_a_huge_timeout_and_then_need_no_request(hub, tmp_path, name):
    assert torch.equal(download_model(tmp_path, name).fc.weight, hub.state["fc.weight"])
    hub.request_count = 0
    assert torch.equal(download_model(tmp_path, name).fc.weight, hub.state["fc.weight"])
    assert hub.request_count == 0


@pytest.mark.parametrize("modules", ["search, huggingface_hub.constants", "huggingface_hub.constants, search"])
def test_timeouts_are_bounded_and_telemetry_is_off_in_either_import_order(modules):
    values = "c.HF_HUB_ETAG_TIMEOUT, c.HF_HUB_DOWNLOAD_TIMEOUT, c.HF_HUB_DISABLE_TELEMETRY"
    code = f"import {modules}; c = huggingface_hub.constants; print({values})"
    variables = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "7", "HF_HUB_DISABLE_TELEMETRY": "0"}
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True)
    assert output.split() == ["600", "7", "True"]


def test_the_error_includes_the_http_status(hub, tmp_path):
    hub.status = 403
    with pytest.raises(InputError, match="HTTP status 403"):
        download_model(tmp_path)


def test_corrupt_weights_are_not_reported_as_a_network_error(hub, tmp_path):
    hub.content = b"not a safetensors file"
    with pytest.raises(InputError, match="SafetensorError") as raised:
        download_model(tmp_path)
    assert "could not be fetched" not in str(raised.value)


@pytest.mark.parametrize("error", [ConnectionRefusedError("refused"), OverflowError("timeout is too large")])
def test_only_a_connection_error_is_reported_as_one(hub, tmp_path, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(file_download, "get_hf_file_metadata", fail)
    with pytest.raises(InputError, match=type(error).__name__) as raised:
        download_model(tmp_path)
    assert ("search init offline" in str(raised.value)) == isinstance(error, ConnectionError)
