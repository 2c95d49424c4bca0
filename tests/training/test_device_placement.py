"""On the meta device, mixing in a host tensor or reading a value raises, as either would break a CUDA graph."""

from contextlib import closing, nullcontext
from functools import partial

import pytest
import torch

import clip_distill
from clip_distill.config.training import LossConfig
from clip_distill.training import phase_model
from clip_distill.training.device_batch_source import DeviceBatchSource
from clip_distill.training.grad_cache import GradCacheStep
from clip_distill.training.micro_batching import MicroBatcher
from clip_distill.training.objective import compute_loss_terms
from clip_distill.training.targets import CachedTargets, OnlineTargets

META = torch.device("meta")


@pytest.mark.parametrize("is_resident", [True, False])
def test_an_image_step_stays_on_its_device_and_reads_no_value(is_resident, base_config, tmp_path, monkeypatch):
    arguments, initialize = [], DeviceBatchSource.__init__
    monkeypatch.setattr(DeviceBatchSource, "__init__", lambda *given: arguments.extend(given) or initialize(*given))
    train = {"device_batches": True, "online_teacher": True, "phases": {"image": 1}}
    clip_distill.train(**base_config, train=train, augment={"mixup": 0.5, "jitter": 0.2}, steps=1, out=tmp_path)
    _, corpus, student, teacher, config = arguments
    student.log_scale = student.module.to(META).log_scale  # unlike a real device, meta replaces each parameter
    teacher.move_to_device(META, torch.float32)
    for module in ("device_batch_source", "targets"):
        monkeypatch.setattr(f"clip_distill.training.{module}.fits_on_gpu", lambda *_: is_resident)
    monkeypatch.setattr(phase_model, "create_autocast", lambda *_: nullcontext())  # the meta device has no autocast
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())

    model, batcher = phase_model.PhaseModel(student, "image", config.training), MicroBatcher(8)
    objective = partial(compute_loss_terms, config=LossConfig(debias=0.1), kl_scale=10.0)
    step = GradCacheStep(model, model, None, torch.amp.GradScaler(enabled=False), objective, batcher)
    with closing(DeviceBatchSource(corpus, student, teacher, config).iterate_batches("image", 0)) as batches:
        batch = next(batches)
    targets = OnlineTargets(CachedTargets(corpus, META), teacher, batcher, compile=False).compute_targets(batch)
    terms = step.compute_gradients(batch.student, targets, None)
    assert {tensor.device for tensor in [*terms.values(), student.image.head.linear.weight.grad]} == {META}
