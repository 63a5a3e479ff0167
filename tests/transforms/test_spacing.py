"""Rotations are rigid in millimetres, so a ball stays a ball."""

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from torch import nn

from monai_dtsc.methods import METHODS
from monai_dtsc.networks.tap import plain
from monai_dtsc.transforms import Preprocess, RandBatchAffine, SliceWise, make_view
from monai_dtsc.transforms.layout import SPACING_KEY, Layout
from tests.making import cohort, trainer_for

TURN = RandBatchAffine(40, 0, 0)


def ball(size, spacing):
    axes = [(torch.arange(length) - (length - 1) / 2) * step for length, step in zip(size, spacing, strict=True)]
    values = torch.exp(-sum(axis**2 for axis in torch.meshgrid(*axes, indexing="ij")) / 50)[None]
    return MetaTensor(values, torch.diag(torch.tensor([*spacing, *[1.0] * (4 - len(size))])))


def is_ball(views, batch):
    return bool((views - plain(batch)).abs().max() < 0.08)


@pytest.mark.parametrize(
    ("turn", "size", "spacings"),
    [
        (TURN, (32, 32, 16), [(1, 1, 2), (2, 1, 2)]),
        (TURN, (32, 32), [(1, 2), (2, 1)]),
        (SliceWise([TURN]), (32, 16, 3), [(1, 2, 5), (2, 2, 5)]),
    ],
)
def test_each_row_is_turned_by_its_own_spacing(turn, size, spacings):
    batch = list_data_collate([ball(size, spacing) for spacing in spacings * 3])
    assert is_ball(make_view(turn, batch, 0), batch) and is_ball(turn.set_random_state(0)(batch), batch)
    assert not is_ball(make_view(turn, batch.as_tensor(), 0), batch)


@pytest.mark.parametrize(
    ("name", "arguments"), [("dtsc_plus", {}), ("fixmatch", {"strong": TURN}), ("sscl", {"strong": TURN})]
)
def test_every_view_of_a_step_has_its_rows_spacing(name, arguments):
    labeled, unlabeled, seen = ball((32, 32), (1, 2)), ball((32, 32), (2, 1)), []
    network = nn.Sequential(nn.Flatten(), nn.Linear(1024, 2))
    network.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    method = METHODS[name]([list_data_collate([{"image": unlabeled}] * 3)], TURN, seed=0, **arguments)
    trainer_for(network, [list_data_collate([{"image": labeled, "label": 1}] * 2)], [method]).run()
    assert len(seen) > 10 and all(is_ball(view, labeled) or is_ball(view, unlabeled) for view in seen)


def test_cached_volumes_carry_the_spacing_of_their_grid(tmp_path):
    for number in range(4):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        values = ball((32, 32, 32), (1, 1, 1))[0].numpy() ** (1 + number / 20)
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / f"{number}.nii")
    found = cohort(tmp_path, (32, 32, 16), test_size=0, val_size=0)
    batch = found.dataset(found.cases)[[0, 1]]
    assert batch[SPACING_KEY].tolist() == [[1, 1, 2]] * 2
    assert is_ball(make_view(TURN, batch["image"], 0, Layout(spacing=batch[SPACING_KEY])), batch["image"])


def test_kept_slices_are_turned_only_within_their_plane():
    batch = torch.arange(5.0).expand(3, 1, 8, 8, 5)
    spacing = torch.tensor([Preprocess((8, 8, 5), keep_slices=True).spacing] * 3)
    torch.testing.assert_close(make_view(TURN, batch, 0, Layout(spacing=spacing)), batch)
