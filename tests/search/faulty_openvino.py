"""A mock of the `openvino` package that computes with ONNX Runtime, and kills or hangs its process on request.

The file fault.txt beside it holds an action, a stage, and the precision of the models that trigger it. The stage is
`load`, `compile` or the number of a model's call.
"""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace

from layers.backends.onnxruntime import OnnxRuntimeRunner

_FAULT_PATH = Path(__file__).with_name("fault.txt")


def hang_with_gil():
    _FAULT_PATH.with_name("hanging.txt").write_text(str(os.getpid()))
    ctypes.PyDLL(None).sleep(1000)


ACTIONS = {"segfault": lambda: ctypes.string_at(0), "abort": os.abort, "hang": hang_with_gil}


class Network:
    def __init__(self, content):
        self.precision = "int8" if b"QuantizeLinear" in content else "fp32"
        self.call_count = 0
        self.trigger_fault("load")
        self.runner = OnnxRuntimeRunner(content, 1)

    def trigger_fault(self, stage):
        if _FAULT_PATH.exists():
            action, *condition = _FAULT_PATH.read_text().split()
            if condition == [stage, self.precision]:
                ACTIONS[action]()

    def clone(self):
        return self

    def reshape(self, shape):
        self.trigger_fault("compile")

    def create_infer_request(self):
        return self

    def infer(self, images, share_inputs):
        self.call_count += 1
        self.trigger_fault(str(self.call_count))
        outputs = (self.runner(images),)
        return SimpleNamespace(to_tuple=lambda: outputs)


class Core:
    def read_model(self, content):
        return Network(content)

    def compile_model(self, network, device, config):
        return network
