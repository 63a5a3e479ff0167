"""The same training steps, as MONAI's and semilearn's users write them."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import usb
from monai import transforms
from monai.data import CacheDataset, DataLoader, ThreadDataLoader
from PIL import Image
from torchvision import transforms as vision
from works import CLASSES, DEVICE, Work, timed

from monai_dtsc.handlers.inputs.batches import endless
from monai_dtsc.networks import Classifier
from monai_dtsc.networks.tap import plain

Files = tuple[list[Path], list[Path]]  # labelled and unlabelled
Cases = list[list[dict[str, Any]]]  # likewise, each with an "image" and a "label"


def _batches(work: Work, datasets: list[Any], workers: int, kind: Any = DataLoader) -> Any:
    """Each pass over a dataset is long, as in real training."""
    options = {"shuffle": True, "drop_last": True, "num_workers": workers, "persistent_workers": workers > 0}
    pairs = zip(datasets, (work.labeled, work.unlabeled), strict=True)
    loaders = [kind(torch.utils.data.ConcatDataset([each] * 50), batch_size=rows, **options) for each, rows in pairs]
    return zip(*(endless(loader, 0) for loader in loaders), strict=True)


def monai_reading(work: Work) -> list[Any]:
    reader = {"reader": "PILReader", "converter": partial(Image.Image.convert, mode="RGB")} if work.dims == 2 else {}
    load = transforms.LoadImaged("image", ensure_channel_first=True, **reader)
    return [load, transforms.Resized("image", work.shape[1:]), transforms.ScaleIntensityd("image")]


def monai_datasets(work: Work, cases: Cases, on_device: bool = False, upright: bool = False) -> list[CacheDataset]:
    """Two views of each case. An `upright` case, such as a chest, is only turned a little and never mirrored."""
    chain = monai_reading(work) + [transforms.EnsureTyped("image", device=DEVICE, track_meta=False)] * on_device
    chain += [transforms.CopyItemsd("image", names="other")]
    angle = 0.17 if upright else 3.14
    ranges = {"rotate_range": [angle] * (2 * work.dims - 3), "scale_range": [0.15] * work.dims}
    for key in ("image", "other"):
        chain += [
            transforms.RandAffined(key, prob=1, translate_range=[0.06 * work.size] * work.dims, **ranges),
            transforms.RandFlipd(key, 0 if upright else 0.5, 1),
            transforms.RandAdjustContrastd(key, 1, (0.8, 1.2)),
            transforms.RandScaleIntensityd(key, 0.15, 1),
        ]
    return [CacheDataset(part, transforms.Compose(chain), progress=False) for part in cases]


def monai_dtsc(
    work: Work, student: Classifier, datasets: list[CacheDataset], workers: int, tuned: bool = False
) -> tuple[Callable[[], float], Classifier]:
    """A step of DT-SC's second phase, and its teacher. `tuned` turns on amp, compile and ThreadDataLoader."""
    batches = _batches(work, datasets, workers, ThreadDataLoader if tuned else DataLoader)
    teacher, optimizer = copy.deepcopy(student), torch.optim.Adam(student.parameters(), 1e-4)
    own, other = (torch.compile(each.backbone, disable=not tuned) for each in (student, teacher))
    scaler = torch.GradScaler(DEVICE.type, enabled=tuned)
    pool = [torch.zeros(1024, student.head.in_features, device=DEVICE)]

    def step() -> float:
        pair = next(batches)
        first, second = (torch.cat([plain(batch[key]) for batch in pair]).to(DEVICE) for key in ("image", "other"))
        first, second = ((view - student.mean) / student.std for view in (first, second))
        with torch.autocast(DEVICE.type, enabled=tuned):
            features = own(first)
            with torch.no_grad():
                b = F.normalize(other(second))
            a = F.normalize(features)
            loss = F.cross_entropy(student.head(features[: work.labeled]), pair[0]["label"].to(DEVICE))
            loss = loss + (a - b).square().sum(1).mean() + (a @ pool[0].T - b @ pool[0].T).square().sum(1).mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        pool[0] = torch.cat([pool[0], (a.detach() + b) / 2])[-1024:]
        for mine, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
            mine.data.mul_(0.9).add_(theirs.data, alpha=0.1)
        return loss.item()

    return step, teacher


def monai_dtsc_step(work: Work, datasets: list[CacheDataset], workers: int, tuned: bool = False) -> float:
    return timed(work, monai_dtsc(work, work.network(), datasets, workers, tuned)[0])


def semilearn_step(work: Work, files: Files, method: str, workers: int) -> float:
    """With its own dataset, strong views, update and averaging, and its amp on a GPU."""
    network, name = work.network(), method.replace("_", "")
    algorithm = usb.algorithm(
        name, usb.Network(network.backbone, network.head), num_train_iter=1, amp=DEVICE.type == "cuda"
    )
    algorithm.ema_model = copy.deepcopy(algorithm.model)
    algorithm.optimizer = torch.optim.Adam(algorithm.model.parameters(), 1e-4)
    from semilearn.datasets.augmentation import RandAugment
    from semilearn.datasets.cv_datasets.datasetbase import BasicDataset

    changes = [
        vision.RandomAffine(180, (0.06, 0.06), (0.85, 1.15), interpolation=vision.InterpolationMode.BILINEAR),
        vision.RandomHorizontalFlip(),
        vision.ColorJitter(0.15, 0.15),
    ]
    weak, strong = (vision.Compose([*changes, *more, vision.ToTensor()]) for more in ([], [RandAugment(3, 5)]))
    pixels = [[np.asarray(Image.open(file)) for file in part] for part in files]
    datasets = [
        BasicDataset(name, part, np.arange(len(part)) % CLASSES, CLASSES, weak, bool(unlabeled), strong)
        for unlabeled, part in enumerate(pixels)
    ]
    batches = _batches(work, datasets, workers, torch.utils.data.DataLoader)
    algorithm.call_hook("before_run", "EMAHook")

    def step() -> None:
        labeled, unlabeled = next(batches)
        rows = {key: value.to(DEVICE) for key, value in (labeled | unlabeled).items() if not key.startswith("idx")}
        algorithm.out_dict, _ = algorithm.train_step(**rows)
        for hook in ("ParamUpdateHook", "EMAHook"):
            algorithm.call_hook("after_train_step", hook)

    return timed(work, step)
