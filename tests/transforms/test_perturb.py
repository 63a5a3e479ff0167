import pytest
import torch
from monai.bundle import ConfigParser
from monai.transforms import Compose, OneOf, RandFlip, RandGaussianNoise, RandGaussianNoised, RandRotate

from monai_dtsc import transforms
from monai_dtsc.apps.scaffold import read_bundle
from monai_dtsc.transforms import (
    BatchPerturbation,
    RandBatchAffine,
    RandBatchNoise,
    RandBatchSomeOf,
    SliceWise,
    default_perturbation,
    make_view,
    strong_perturbation,
)
from monai_dtsc.transforms.perturb import Draws
from monai_dtsc.transforms.strong import random_box

_NOT_ALONE = ("RandBatchSomeOf", "RandBatchSharpness", "RandBatchCutout")
OURS = [getattr(transforms, name)() for name in transforms.__all__ if "RandBatch" in name and name not in _NOT_ALONE]
OURS += [strong_perturbation()]
STOCK = [
    RandGaussianNoise(1),
    Compose([RandGaussianNoised("img", 1)]),
    OneOf([RandRotate(0.5, prob=1), RandGaussianNoise(1)]),
    Compose([RandBatchNoise(), RandFlip(0.5)]),
]


@pytest.mark.parametrize("shape", [(2, 9, 12), (1, 6, 7, 8)])
@pytest.mark.parametrize("transform", OURS + STOCK)
def test_each_case_and_view_gets_its_own_repeatable_draw(transform, shape):
    batch = torch.randn(shape, generator=torch.Generator().manual_seed(0)).expand(4, *shape).clone()
    before, first = batch.clone(), make_view(transform, batch, 1)
    assert type(first) is torch.Tensor and first.shape == batch.shape and torch.equal(batch, before)
    assert len(torch.cat([first, make_view(transform, batch, 2)]).unique(dim=0)) == 8
    assert torch.equal(first, make_view(transform, batch, 1))


def test_default_suits_any_normalisation():
    batch = torch.rand(3, 1, 12, 12)
    expected = 50 * make_view(default_perturbation(), batch, 0) - 20
    torch.testing.assert_close(make_view(default_perturbation(), 50 * batch - 20, 0), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("bundle", "stays"), [("pneumonia", True), ("alzheimer", True), ("isic", False)])
def test_only_skin_is_turned_over(bundle, stays):
    batch = torch.zeros(64, 1, 32, 32)
    batch[..., 4:12, 4:12] = 1
    views = make_view(ConfigParser(read_bundle(bundle)).get_parsed_content("perturb"), batch, 0)
    corners = torch.nn.functional.avg_pool2d(views, 16).flatten(1).argmax(dim=1)
    assert set(corners.tolist()) == ({0} if stays else {0, 1, 2, 3})


def test_rotation_keeps_a_circle_round_in_a_picture_that_is_not_square():
    y, x = torch.meshgrid(torch.arange(40) - 19.5, torch.arange(80) - 39.5, indexing="ij")
    batch = torch.exp(-(x**2 + y**2) / 60).expand(8, 1, 40, 80)
    torch.testing.assert_close(make_view(RandBatchAffine(180, 0, 0), batch, 0), batch, atol=0.02, rtol=0)


def test_slice_wise_never_mixes_slices():
    batch = torch.arange(5.0).expand(3, 2, 8, 8, 5)
    torch.testing.assert_close(make_view(SliceWise([RandBatchAffine(45)]), batch, 0), batch)


@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 15, 9), (1, 12, 12, 1), (2, 12, 10, 5)])
def test_strong_views_differ_by_row_and_never_invert_a_case(shape):
    ramp = torch.linspace(0, 1, shape[1]).view(-1, *[1] * (len(shape) - 2)).expand(32, *shape)
    view = make_view(strong_perturbation(), ramp, 0)
    assert view.shape == ramp.shape and len(view.flatten(1).unique(dim=0)) == 32
    assert (view[:, :, -3:].flatten(1).mean(1) > view[:, :, :3].flatten(1).mean(1)).all()
    assert torch.equal(view, make_view(strong_perturbation(), ramp, 0))


def test_each_row_gets_its_own_count_of_the_transforms():
    class Add(BatchPerturbation):
        def __init__(self, amount):
            self.amount = amount

        def perturb(self, batch, draws):
            return batch + self.amount

    sums = make_view(RandBatchSomeOf([Add(1), Add(10), Add(100)], 2), torch.zeros(50, 1, 1, 1), 0)
    assert sums.unique().tolist() == [11, 101, 110]


def test_a_box_has_the_sides_asked_for():
    batch = torch.zeros(20, 1, 8, 12, 4)
    boxes = random_box(batch, torch.full((20,), 0.5), Draws(0, batch))
    assert boxes.flatten(1).sum(1).tolist() == [4 * 6 * 2] * 20 and len(boxes.unique(dim=0)) > 5
