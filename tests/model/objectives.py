import torch.nn.functional as F


def whole_logits(hidden, head, batch):
    return head.map(
        lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"), hidden, batch.labels
    )
