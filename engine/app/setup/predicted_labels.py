"""A model's own predictions, which serve as the labels of images that came without any."""

import numpy as np
import torch

from fissure.engine.core.progress import Progress, Work
from fissure.engine.data.dataset import Dataset, DatasetSubset
from fissure.engine.models.classifier import Classifier
from fissure.engine.models.probe import usable_device


def predicted_labels(model: Classifier, dataset: Dataset, device: torch.device) -> Work[np.ndarray]:
    device = usable_device(model, device)
    placed, count = model.placed(device), dataset.info.count
    labels = np.empty(count, np.int64)
    for start in range(0, count, placed.batch_size):
        yield Progress(start / count, "Labelling the images with the model's predictions")
        rows = np.arange(start, min(start + placed.batch_size, count))
        images = DatasetSubset(dataset, rows).images(model.info.input_shape, model.info.fit)
        labels[rows] = placed.logits(torch.from_numpy(images).to(device)).argmax(1).cpu().numpy()
    return labels
