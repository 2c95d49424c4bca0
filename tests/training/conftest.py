import pytest

from clip_distill.training.trainer import Trainer


@pytest.fixture
def recorded_steps(monkeypatch):
    """The batch and the targets of every step that a run takes."""
    steps, train_step = [], Trainer.train_step

    def record_step(self, phase, batch, step):
        steps.append((batch, self.target_provider.compute_targets(batch)))
        return train_step(self, phase, batch, step)

    monkeypatch.setattr(Trainer, "train_step", record_step)
    return steps
