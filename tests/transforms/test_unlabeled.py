import pytest
import torch
from monai import transforms as T
from monai.data import CacheDataset

from monai_dtsc.transforms import for_unlabeled
from tests.handlers.test_loop import documented
from tests.making import refused, save, stripes


class Doubled(T.MapTransform):
    def __call__(self, data):
        return data | {key: 2 * data[key] for key in self.keys}


def test_the_documented_line_gives_the_same_images_and_leaves_the_original(tmp_path):
    file = str(save(tmp_path / "case.png", stripes(0)))
    own = T.Compose(
        [
            T.LoadImaged("image", ensure_channel_first=True),
            T.EnsureTyped(["label", "image"], dtype=[torch.long, torch.float64]),
            T.Compose([T.AsDiscreted("label", to_onehot=2), Doubled(["image", "label"])]),
            T.OneOf([T.Lambdad("label", abs), T.Lambdad("image", torch.neg)], weights=[1, 0]),
            T.CopyItemsd(["image", "label"], times=2, names=list("abcd")),
            T.SelectItemsd(["image", "label", "c"]),
        ]
    )
    names = {"files": [file], "train_transforms": own}
    exec(documented("Your own transforms"), names)
    expected, cached = own({"image": file, "label": 1}), CacheDataset([{"image": file}], for_unlabeled(own))
    for case in (names["unlabeled"][0], cached[0]):
        assert list(case) == ["image", "c"]
        torch.testing.assert_close(case["image"], expected["image"])
    assert expected["label"].tolist() == [0, 2]
    with pytest.raises(RuntimeError):
        own({"image": file})


def test_the_copy_has_draws_of_its_own_and_takes_none_from_the_original():
    def noisy():
        return T.Compose([T.RandGaussianNoised(["image", "y"], prob=1)]).set_random_state(0)

    own, case = noisy(), {"image": torch.zeros(1, 2, 2), "y": torch.zeros(1, 2, 2)}
    unlabeled = for_unlabeled(own, "y")({"image": case["image"]})["image"]
    assert torch.equal(first := own(case)["image"], noisy()(case)["image"]) and not torch.equal(first, unlabeled)


def test_a_step_that_needs_the_label_to_change_the_image_is_refused():
    with refused("CropForegroundd", "source_key"):
        for_unlabeled(T.Compose([T.CropForegroundd(["image", "label"], source_key="label")]))
