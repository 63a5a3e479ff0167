"""The methods of `semilearn` (the USB benchmark) on a CPU and a given network.

pip install --no-deps semilearn==0.3.2
"""

import sys
from argparse import Namespace
from importlib import import_module
from typing import Any
from unittest.mock import MagicMock, patch

from torch import Tensor, nn

_UNUSED = "torchaudio wandb aim progress progress.bar ruamel ruamel.yaml skimage skimage.filters skimage.util"
ARGUMENTS = {
    **dict.fromkeys(["save_name", "save_dir", "resume", "gpu"]),
    **dict.fromkeys(["amp", "distributed", "use_wandb", "use_aim", "use_quantile", "clip_thresh"], False),
    **{"ema_m": 0.999, "epoch": 1, "num_eval_iter": 0, "num_log_iter": 0, "clip_grad": 0, "rank": 0, "world_size": 1},
    **{"use_cat": True, "hard_label": True, "T": 0.5, "ulb_loss_ratio": 1.0, "p_cutoff": 0.95, "unsup_warm_up": 0.4},
}


class Network(nn.Module):
    """A backbone and a head, as semilearn calls them."""

    def __init__(self, backbone: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.backbone, self.head, self.num_features = backbone, head, head.in_features

    def forward(self, rows: Tensor, only_feat: bool = False, only_fc: bool = False) -> Any:
        if only_fc or only_feat:
            return (self.head if only_fc else self.backbone)(rows)
        features = self.backbone(rows)
        return {"logits": self.head(features), "feat": features}


def algorithm(name: str, network: Network, **arguments: Any) -> Any:
    """Without data or an optimizer. Its audio, logging and configuration packages need not be installed."""
    stand_ins = {module: MagicMock() for module in _UNUSED.split() if module not in sys.modules}
    sys.modules.update(stand_ins)
    for module in ("semilearn.nets", "semilearn.nets.utils"):  # they need older versions of timm and transformers
        sys.modules.setdefault(module, MagicMock())
    kind = import_module("semilearn.algorithms").name2alg[name]
    for module in stand_ins:
        del sys.modules[module]
    args = Namespace(**ARGUMENTS | arguments, algorithm=name, num_classes=network.head.out_features)
    args.use_pretrain = args.pretrain_path = None
    absent = {"set_dataset": MagicMock(), "set_data_loader": MagicMock(), "set_optimizer": lambda _: (None, None)}
    with patch.multiple(kind, **absent, set_ema_model=MagicMock()), patch.object(Tensor, "cuda", lambda rows, _: rows):
        return kind(args, lambda **_: network)
