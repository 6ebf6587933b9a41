"""FOL keeps its precision on Apple's GPU, which has no float64."""

import torch
from torch import nn

from fissure.engine.methods.selection.fol import logits_loss_and_gradient
from tests.pretend_gpu import PretendGpu


def test_a_confident_answer_keeps_its_whole_gradient():
    logits, labels = torch.tensor([[40.0, 0], [0, 40]]), torch.tensor([0, 0])
    with PretendGpu("mps") as gpu:
        given = logits.to(gpu.device), labels.to(gpu.device)
        gradient = logits_loss_and_gradient(nn.Identity(), *given)[2].cpu()
    wrong = torch.tensor([[-40.0], [40]]).sigmoid()
    torch.testing.assert_close(gradient, wrong * torch.tensor([-1, 1]), rtol=1e-5, atol=0)
