"""Takes imported models through retrain, compare and export, and scores the exported file in ONNX
Runtime. The retraining is brief: this shows that the path works, not what it can gain."""

import os
import sys
import tempfile
from pathlib import Path

import fissure
from benchmarks.subjects import DATA, cifar10, mnist

IMAGES = 1000
MODELS = {
    "models/resnet20-12fca82f.th": ("cifar10", cifar10, 2 / 255),
    "wild-models/cifar10_tf2onnx.onnx": ("cifar10", cifar10, 2 / 255),
    "wild-models/mnist_model_zoo.onnx": ("mnist", mnist, 0.1),
    "wild-models/deephunter_lenet5.h5": ("mnist", mnist, 0.1),
}


def round_trip(model: str, exported: Path) -> bool:
    import onnxruntime

    folder, test_images, epsilon = MODELS[model]
    data, training = (fissure.load_data(DATA / folder, train=part) for part in (False, True))
    cases = fissure.run(
        "fgsm",
        DATA / model,
        data,
        train_data=training,
        seeds="training",
        limit=200,
        epsilon=epsilon,
    )
    proof = {"limit": IMAGES, "epsilon": epsilon, "attacked": 32, "effort": "quick"}
    retrained = fissure.run("retrain", inputs=cases, epochs=1, training_images=1000, **proof)
    compared = fissure.run("compare", retrained, **proof).summary
    retrained.export(exported)
    images, labels = (part.numpy() for part in test_images(IMAGES))
    logits = onnxruntime.InferenceSession(exported).run(None, {"images": images})[0]
    in_runtime = float((logits.argmax(1) == labels).mean())
    shares = compared["original"]["clean_accuracy"], compared["clean_accuracy"], in_runtime
    print(
        f"| {Path(model).name} |", " | ".join(f"{share:.1%}" for share in shares), "|", flush=True
    )
    return in_runtime == compared["clean_accuracy"]


def main() -> int:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print("| Model | Before | Retrained | Exported, in ONNX Runtime |\n" + "|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as folder:
        return sum(not round_trip(model, Path(folder) / "m.onnx") for model in MODELS)


if __name__ == "__main__":
    sys.exit(main())
