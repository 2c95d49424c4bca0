"""Mean centering and hubness correction of a trained image head, against items that rank high for every query."""

import torch
from torch import Tensor, nn

from clip_distill.students.backbones import HubnessCorrection, ProjectionHead

_COMPONENT_COUNT = 192
_HIDDEN_UNITS = 256
_STEP_COUNT = 600
_BATCH_SIZE = 256
_NOISE_SCALE = 0.5


@torch.no_grad()
def center_head(head: ProjectionHead, mean: Tensor, fraction: float) -> None:
    """Subtract `fraction` of the head's mean output (d,) from its bias.

    For an uncertain image a student outputs nearly that mean, so the texts near the mean would always rank first.
    """
    head.linear.bias.sub_(fraction * mean)


def fit_hubness_correction(outputs: Tensor, texts: Tensor, scale: float) -> HubnessCorrection:
    """Fit a small network that subtracts each image's log-sum-exp over `texts` from its scores.

    Training fixes how an image ranks the texts, but not the offset of its scores, which a search compares between
    images. The network predicts that offset from the embedding, so no text has to ship.

    Args:
        outputs: (n, d), the head's unnormalized outputs for some images.
        texts: (m, d), unit embeddings.
        scale: The logit scale.
    """
    torch.manual_seed(0)
    mean, embedding_dim = outputs.mean(0), outputs.shape[1]
    # The network trains on the principal components, for which a few hundred images are enough.
    std = outputs.std(0).norm() / _COMPONENT_COUNT**0.5 + 1e-6
    basis = torch.linalg.svd(outputs - mean, full_matrices=False).Vh[:_COMPONENT_COUNT]
    codes, text_codes, mean_scores = (outputs - mean) @ basis.T / std, texts @ basis.T, texts @ mean

    def compute_offsets(codes: Tensor) -> tuple[Tensor, Tensor]:
        norms = torch.addmm(mean, codes * std, basis).norm(dim=1, keepdim=True)
        scores = torch.addmm(mean_scores, codes * std, text_codes.T).mul_(scale / norms)
        return scores.logsumexp(1, keepdim=True) / scale, norms

    offsets, norms = compute_offsets(codes)
    mean_offset, target_scale = offsets.mean(), (offsets.std() + 1e-6) * norms.mean()
    network = _initialize_network(codes, text_codes, min(_HIDDEN_UNITS, embedding_dim // 2))
    first_weight, *other_parameters = network.parameters()
    optimizer = torch.optim.Adam([{"params": [first_weight], "lr": 3e-3}, {"params": other_parameters, "lr": 1e-2}])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEP_COUNT)
    for _ in range(_STEP_COUNT):
        samples = _sample_mixed_codes(codes)
        offsets, norms = compute_offsets(samples)
        targets = (offsets - mean_offset) * norms / target_scale
        nn.functional.mse_loss(network.predict_offset(samples), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    weight = network.hidden.weight.detach() @ basis / std
    unprojected = {"hidden.weight": weight, "hidden.bias": network.hidden.bias - weight @ mean}
    correction = HubnessCorrection(embedding_dim, len(weight)).to(outputs.device)
    correction.load_state_dict(network.state_dict() | unprojected | {"axis": target_scale * _solve_common_axis(texts)})
    return correction


@torch.no_grad()
def _initialize_network(codes: Tensor, text_codes: Tensor, unit_count: int) -> HubnessCorrection:
    """Each hidden unit starts active for the images that match one text."""
    network = HubnessCorrection(codes.shape[1], unit_count).to(codes.device)
    directions = text_codes[torch.randint(len(text_codes), (unit_count,))] - text_codes.mean(0)
    network.hidden.weight.copy_(directions / ((codes @ directions.T).std() + 1e-6))
    network.hidden.bias.fill_(-1)
    network.out.weight.fill_(0.01)
    return network


def _sample_mixed_codes(codes: Tensor) -> Tensor:
    """Return noisy mixtures of two images, which approximate unseen images."""
    first, second = codes[torch.randint(len(codes), (2, _BATCH_SIZE), device=codes.device)]
    fraction, gain = torch.rand(2, _BATCH_SIZE, 1, device=codes.device)
    mixtures = first + 0.7 * fraction * second + _NOISE_SCALE * codes.std(0) * torch.randn_like(first)
    return mixtures * (0.8 + 0.3 * gain) / (1 + _NOISE_SCALE**2 + (0.7 * fraction) ** 2).sqrt()


def _solve_common_axis(texts: Tensor) -> Tensor:
    """Return the vector whose dot product with every text is nearest to 1, so that it shifts all scores equally."""
    moments = texts.T @ texts / len(texts) + 1e-4 * torch.eye(texts.shape[1], device=texts.device)
    return torch.linalg.solve(moments, texts.mean(0))
