"""The peers that convert a whole PyTorch model, for inference in float32."""

import importlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gradkernels._core.settings import get_num_threads

Predictor = Callable[[Tensor], Tensor]


def _in_openvino(model: nn.Module, example: Tensor) -> Predictor:
    openvino = importlib.import_module("openvino")
    converted = openvino.convert_model(model, example_input=example, input=list(example.shape))
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": get_num_threads()}
    compiled = openvino.compile_model(converted, "CPU", settings)
    return lambda x: torch.from_numpy(compiled(x.numpy())[0])


def _in_onnx_runtime(model: nn.Module, example: Tensor) -> Predictor:
    runtime = importlib.import_module("onnxruntime")
    program = torch.onnx.export(model, (example,), dynamo=True, verbose=False)
    assert program is not None
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Frees the cores.
    graph = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def converted(name: str, model: nn.Module, example: Tensor) -> Predictor:
    """The model in "openvino" or "onnxruntime", for inputs of the example's shape."""
    with warnings.catch_warnings(action="ignore"):  # Tracers warn of every branch.
        return {"openvino": _in_openvino, "onnxruntime": _in_onnx_runtime}[name](model, example)
