"""A projection head as plain linear layers, for the formats that rebuild a tower from another library's parts."""

import torch
from torch import Tensor

from clip_distill.students.backbones import ProjectionHead

type LinearWeights = tuple[Tensor, Tensor]
"""A weight (out_features, in_features) and a bias (out_features,)."""


def fold_standardization(head: ProjectionHead) -> LinearWeights:
    """Return `head`'s linear layer with its feature standardization folded in."""
    weight = head.linear.weight / head.feature_std
    return weight, head.linear.bias - weight @ head.feature_mean


def convert_head(head: ProjectionHead) -> list[LinearWeights]:
    """Return one linear layer that computes `head`, or with a hubness correction two, with a ReLU between them."""
    weight, bias = fold_standardization(head)
    if not (correction := head.hubness_correction):
        return [(weight, bias)]
    # The embedding v passes through the ReLU as relu(v) - relu(-v).
    identity = torch.eye(len(bias))
    hidden_weight = torch.cat([weight, -weight, correction.hidden.weight @ weight])
    hidden_bias = torch.cat([bias, -bias, correction.hidden(bias)])
    output_weight = torch.cat([identity, -identity, -correction.axis[:, None] * correction.out.weight], dim=1)
    return [(hidden_weight, hidden_bias), (output_weight, -correction.out.bias * correction.axis)]
