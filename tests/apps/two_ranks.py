"""Run by torchrun: several runs in one launch, with each rank's state saved beside them."""

import contextlib
import os
import signal
from pathlib import Path
from unittest.mock import patch

import fire
import torch
from ignite.engine import Events
from monai.bundle import ConfigWorkflow

from monai_dtsc.methods import METHODS


def run(_, config_file, output_dir, **keys):
    parent, rank = Path(output_dir).parent, int(os.environ["RANK"])

    def train(folder, moment=None, stop=False, **changes):
        workflow = ConfigWorkflow(config_file, output_dir=str(parent / folder), **keys | changes)
        workflow.initialize()
        trainer, state = workflow.trainer, {}
        method = workflow.parser.get_parsed_content("method_handler")
        if stop and rank == 1:  # only one rank hears of it
            trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: os.kill(os.getpid(), signal.SIGTERM))

        @trainer.on(Events.ITERATION_COMPLETED)
        def keep():
            state.update(method=method.state_dict(), weights=[p.detach().clone() for p in trainer.network.parameters()])

        with contextlib.suppress(SystemExit):
            workflow.run()
        if moment:
            tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(state) if isinstance(leaf, torch.Tensor)]
            torch.save(tensors, parent / f"{moment}{rank}.pt")
        torch.distributed.barrier()

    train("two", "whole")
    train("stopped", "stopped", stop=True)
    assert (parent / "stopped" / "checkpoint.pt").exists()
    train("stopped")
    folded = {"cross_fit": True, "val_size": None, "method": "dtsc_plus", "max_steps": 6, "fold_steps": 6}
    train("folded", "folded", **folded)
    train("folded_cut", stop=True, **folded)
    train("folded_cut", **folded)
    normed = keys["network_def"] | {"norm": True}
    train("normed", "normed", network_def=normed)
    with patch("monai_dtsc.training.job.finalize"):
        for method in METHODS:
            train(method, method, network_def=normed, method=method, max_steps=5)


if __name__ == "__main__":
    fire.Fire({"run": run})
