"""What the output layer says about each token."""

from typing import NamedTuple

from torch import Tensor


class TokenScores(NamedTuple):
    """Three tensors of one shape. The first two are fp32, and have gradients."""

    log_prob: Tensor  # of the target
    log_z: Tensor  # the log-sum-exp of the logits
    target: Tensor
