import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from monai_dtsc.reports.occlusion import occlusion_map


def planted(size, random):
    """Return noise with a bright mark of 4 pixels a side, and the mark's mask."""
    mask = torch.zeros(1, *size)
    mask[(0, *(slice(start, start + 4) for start in random.integers(np.array(size) - 3)))] = 1
    return torch.lerp(0.4 * torch.rand(1, *size), torch.ones(()), mask), mask


class SlicedViT(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.vit = VisionTransformer(size[:2], 4, 1, 2, "max", embed_dim=16, depth=1, num_heads=2)

    def forward(self, images):
        slices = (images if images.ndim == 5 else images[..., None]).movedim(-1, 1)
        return self.vit(slices.flatten(0, 1) - 0.2).unflatten(0, slices.shape[:2]).amax(dim=1)


def conv_net(size):
    conv, pool = (nn.Conv2d, nn.AdaptiveMaxPool2d) if len(size) == 2 else (nn.Conv3d, nn.AdaptiveMaxPool3d)
    return nn.Sequential(conv(1, 8, 3, 2, 1), nn.ReLU(), pool(1), nn.Flatten(), nn.Linear(8, 2))


@pytest.fixture(
    scope="module", params=[(build, size) for build in (conv_net, SlicedViT) for size in ((32, 24), (20, 16, 12))]
)
def explained(request):
    """A network that has learnt to tell whether there is a mark, and some cases with their masks and maps."""
    build, size = request.param
    torch.manual_seed(0)
    network, random = build(size), np.random.default_rng(0)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(60):
        images = torch.stack([planted(size, random)[0] for _ in range(6)])
        images[:3] = 0.4 * torch.rand_like(images[:3])
        optimizer.zero_grad()
        F.cross_entropy(network(images), torch.arange(6) // 3).backward()
        optimizer.step()

    @torch.no_grad()
    def predict(batch):
        return network(batch).double().softmax(dim=1)[:, 1].numpy()

    cases = [planted(size, random) for _ in range(6)]
    return predict, [(case, mask, occlusion_map(predict, case)) for case, mask in cases]


def test_the_map_finds_a_planted_mark(explained):
    for case, mask, heat in explained[1]:
        assert heat.shape == case.shape and heat.min() >= 0 and heat.max() == 1
        peak = torch.tensor(np.unravel_index(heat.argmax().item(), heat.shape))
        assert (mask.nonzero() - peak).abs().amax(dim=1).min() <= 2
        assert heat[mask == 1].mean() > 5 * heat[mask == 0].mean()


def test_hiding_what_is_lit_lowers_the_probability_more_than_hiding_as_much_at_random(explained):
    (predict, cases), random = explained, np.random.default_rng(0)
    for case, _, heat in cases:
        lit, axes = heat > heat.quantile(0.85), tuple(range(heat.ndim))
        masks = torch.stack([lit, *(lit.roll(random.integers(heat.shape).tolist(), axes) for _ in range(20))])
        falls = predict(case[None]) - predict(torch.where(masks, 0.4 * torch.rand_like(case), case))
        assert falls[0] > 0.2 and falls[0] > 2 * falls[1:].mean()


@pytest.mark.parametrize("depth", [0, 21, 46, 63])
def test_the_brightest_slice_is_the_one_with_the_mark(depth):
    case = torch.zeros(1, 16, 16, 64)
    case[0, 3:5, 10:12, depth] = 1
    heat = occlusion_map(lambda batch: (10 * batch.flatten(1).amax(dim=1) - 5).sigmoid().numpy(), case)
    assert heat.sum((0, 1, 2)).argmax() == depth


@pytest.mark.parametrize(("size", "passes"), [((96, 96), 82), ((16, 16, 64), 42), ((16, 16, 1), 28)])
def test_a_model_that_ignores_the_case_gets_a_dark_map_in_few_passes(size, passes):
    rows = []

    def predict(batch):
        rows.append(len(batch))
        return np.ones(len(batch))

    assert not occlusion_map(predict, torch.rand(3, *size)).any() and sum(rows) == passes
