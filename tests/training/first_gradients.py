"""Runs the command line, and saves the gradients of each phase's first two steps. No weight is updated."""

import torch
from accelerate import PartialState

from clip_distill.cli.main import main
from clip_distill.training.grad_cache import GradCacheStep


def record_gradients(arguments, path, set_attribute=setattr):
    compute_gradients, gradients = GradCacheStep.compute_gradients, {}

    def compute_and_record(self, batch, *arguments):
        name = "+".join(batch.inputs) + (" again" if self.has_fitted_in_memory else "")
        terms = compute_gradients(self, batch, *arguments)
        parameters = self.model.named_parameters()
        gradients.setdefault(name, {key: p.grad.cpu().clone() for key, p in parameters if p.grad is not None})
        if PartialState().is_main_process:
            torch.save(gradients, path)
        self.model.zero_grad()
        return terms

    set_attribute(GradCacheStep, "compute_gradients", compute_and_record)
    return main(arguments)
