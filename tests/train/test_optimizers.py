import torch

from drafthead.train.fitting.optimizers import Muon
from drafthead.train.recipe import TrainRecipe


def muon_step(gradient, **settings):
    matrix = torch.nn.Parameter(torch.zeros_like(gradient))
    matrix.grad = gradient
    Muon([matrix], TrainRecipe(**settings), torch.float32).step()
    return matrix.detach()


def test_muon_rows_orthogonalises_each_part_of_the_shorter_side_alone():
    gradient = torch.randn(40, 10) * torch.logspace(-1, 0, 10)
    expected = torch.cat([muon_step(part) for part in gradient.split([4, 3, 3], 1)], 1)
    torch.testing.assert_close(muon_step(gradient, muon_rows=4), expected)
    assert not torch.allclose(muon_step(gradient), expected, atol=1e-4)
