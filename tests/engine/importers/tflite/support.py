"""Writes tiny TFLite files. LiteRT is the oracle of what they compute."""

import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from fissure.engine.data.dataset import ArrayImages, Dataset
from fissure.engine.data.info import DataInfo
from fissure.engine.importers.registry import read_model
from fissure.engine.models.info import ModelOptions

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 9, 8, 3), np.uint8)


def filled(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    assert set(fields) <= set(vars(made))
    vars(made).update(fields)
    return made


class LiteWriter:
    def __init__(self, shape=(1, 9, 8, 3), dtype="float32", grid=None):
        self.graph = filled("SubGraph", tensors=[], operators=[], inputs=[0])
        self.model = filled("Model", version=3, subgraphs=[self.graph], operatorCodes=[])
        self.model.buffers = [filled("Buffer")]
        self.tensor(shape, dtype, grid)

    def tensor(self, shape, dtype="float32", grid=None, buffer=0):
        """A `grid` is a scale and a zero point, and perhaps the axis that they run along."""
        kind = getattr(schema.TensorType, str(dtype).upper())
        name = f"t{len(self.graph.tensors)}"
        tensor = filled("Tensor", shape=list(shape), type=kind, buffer=buffer, name=name)
        if grid:
            scale = np.atleast_1d(grid[0]).astype(np.float32)
            tensor.quantization = filled(
                "QuantizationParameters",
                scale=scale,
                zeroPoint=np.full(len(scale), grid[1], np.int64),
                quantizedDimension=grid[2] if len(grid) > 2 else 0,
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def buffer(self, content):
        self.model.buffers.append(filled("Buffer", data=np.frombuffer(content, np.uint8)))
        return len(self.model.buffers) - 1

    def constant(self, array, grid=None):
        return self.tensor(array.shape, array.dtype, grid, self.buffer(array.tobytes()))

    def whole(self, numbers):
        return self.constant(np.array(numbers, np.int32))

    def random(self, *shape):
        numbers = np.random.default_rng(len(self.graph.tensors)).normal(0, 0.4, shape)
        return self.constant(numbers.astype(np.float32))

    def add(self, kind, inputs, shape, options=None, dtype="float32", grid=None, **fields):
        code = getattr(schema.BuiltinOperator, kind)
        self.model.operatorCodes.append(
            filled("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        )
        self.model.operatorCodes[-1].version = 2 if kind == "BROADCAST_TO" else 1  # its first
        made = self.tensor(shape, dtype, grid)
        number = len(self.model.operatorCodes) - 1
        operator = filled("Operator", opcodeIndex=number, inputs=list(inputs), outputs=[made])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = filled(f"{options}Options", **fields)
        self.graph.operators.append(operator)
        return made

    def scores(self, x, classes=4):
        count = int(np.prod(self.graph.tensors[x].shape))
        inputs = [x, self.random(classes, count), self.random(classes)]
        return self.add("FULLY_CONNECTED", inputs, (1, classes), "FullyConnected")

    def save(self, path, *outputs, appended=None):
        self.graph.outputs = list(outputs) or [len(self.graph.tensors) - 1]
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        for name, text in (appended or {}).items():
            with zipfile.ZipFile(path, "a") as archive:
                archive.writestr(name, text)
        return path


def quantised_net(dtype="int8"):
    """A convolution whose ReLU is only in its range, a dense layer and a softmax, on 0..1."""
    random, bottom = np.random.default_rng(1), np.iinfo(dtype).min
    net = LiteWriter(dtype=dtype, grid=(1 / 255, bottom))

    def weights(shape, scale, fed):
        steps = random.integers(-100, 100, shape)
        if len(shape) == 2:
            steps -= steps.mean(1, keepdims=True).round().astype(int)
        bias = random.integers(-200, 200, shape[0]).astype(np.int32)
        kernel = net.constant((steps + 128 + bottom).astype(dtype), (scale, 128 + bottom))
        return [kernel, net.constant(bias, (np.multiply(scale, fed), 0))]

    scale = [0.004, 0.008, 0.002, 0.006] if dtype == "int8" else 0.005
    inputs = [0, *weights((4, 3, 3, 3), scale, 1 / 255)]
    x = net.add(
        "CONV_2D", inputs, (1, 5, 4, 4), "Conv2D", dtype, (0.01, bottom), strideH=2, strideW=2
    )
    inputs = [x, *weights((3, 80), 0.005, 0.01)]
    x = net.add("FULLY_CONNECTED", inputs, (1, 3), "FullyConnected", dtype, (0.04, bottom + 128))
    net.add("SOFTMAX", [x], (1, 3), "Softmax", dtype, (1 / 256, bottom), beta=1.0)
    return net


def litert_answers(path, images):
    """`images` are NHWC, as the file's input holds them."""
    interpreter = Interpreter(model_content=Path(path).read_bytes())  # whatever its name
    interpreter.allocate_tensors()
    (fed,), given = interpreter.get_input_details(), interpreter.get_output_details()[0]
    rows = []
    for image in images:
        interpreter.set_tensor(fed["index"], image[None].astype(fed["dtype"]))
        interpreter.invoke()
        rows.append(interpreter.get_tensor(given["index"]).ravel())
    return np.stack(rows)


def imported(path, **options):
    info = DataInfo(
        name="noise",
        purpose="evaluation",
        count=len(IMAGES),
        class_names=("0", "1", "2"),
        numbered=True,
        shape=(3, 9, 8),
        sha256="",
    )
    sample = Dataset(info, ArrayImages(IMAGES), np.arange(len(IMAGES)) % 3).sample(len(IMAGES))
    return next(iter(read_model(path, ModelOptions(**options)).candidates(sample)))
