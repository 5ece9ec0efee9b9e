"""What a user might write, well or badly. The tests name these by `_target_`."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from hydratron.api import Callback, Objective, TokenObjective, UpdateRule


class RowObjective(Objective):
    """Not linear in a row's tokens, and it uses the hidden states beside the head, and the head twice."""

    def __call__(self, hidden, head, batch):
        rows = -head.log_probs(hidden, batch.labels).sum(1)
        skipping = -head.log_probs(hidden[:, :-1], batch.labels[:, 1:]).sum()
        size = hidden.float().square().mean(-1).where(batch.mask, 0).sum()
        return (20 * (rows.add(1).sqrt() - 1)).sum() + 0.3 * skipping + 0.5 * size, {"size": size}


class OddTokenLoss(TokenObjective):
    """Its gradient is 0 for some tokens, and for others it is that of the target's logit alone."""

    def token_loss(self, scores):
        plain = -0.7 * scores.log_prob + 0.05 * scores.log_z.square()
        logit = -(scores.log_prob + scores.log_z)
        return torch.where(scores.target % 3 == 0, plain, logit * (scores.target % 3 == 1))


class ScaledTokenLoss(OddTokenLoss):
    def __call__(self, hidden, head, batch):
        return 3 * super().__call__(hidden, head, batch)[0]


class Annealed(TokenObjective):
    """It counts its micro-batches in training."""

    def __init__(self):
        self.calls = 0

    def token_loss(self, scores):
        self.calls += torch.is_grad_enabled()
        return -scores.log_prob * (1 + 0.1 * self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def mean_loss(hidden, head, batch):
    return -head.log_probs(hidden, batch.labels).mean()


def unmasked_loss(hidden, head, batch):
    return hidden.square()


def noisy_loss(hidden, head, batch):
    return -head.log_probs(hidden, batch.labels) * torch.rand(len(hidden), 1) * 5


def failing_loss(hidden, head, batch):
    raise FileExistsError("my own words")


class ShiftedMlp(nn.Module):
    """It looks at the position before, has a loss of its own, and parameters of 0, 1, 2 and 3 axes."""

    def __init__(self, hidden_size, layer_idx):
        super().__init__()
        self.mix = nn.Conv1d(hidden_size, hidden_size, 2, padding=1)
        self.out = nn.Linear(hidden_size, hidden_size)
        self.gain = nn.Parameter(torch.tensor(0.5 + layer_idx))
        self.fixed = nn.Parameter(torch.randn(hidden_size), requires_grad=False)

    def forward(self, x):
        inner = self.mix(x.mT)[..., :-1].mT.tanh()
        return self.gain * self.out(inner) + self.fixed, {"sparsity_loss": 0.1 * inner.square().mean(-1)}


class Flawed(nn.Module):
    def __init__(self, hidden_size, flaw):
        super().__init__()
        self.flaw, self.tokenwise = flaw, flaw == "tokenwise"
        self.out = nn.Linear(hidden_size, hidden_size)
        nn.init.zeros_(self.out.weight)
        self.spare = nn.Parameter(torch.ones(3)) if flaw == "spare" else None
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += self.flaw == "buffer"
        mixed = {
            "future": x.flip(1),
            "rows": x - x.mean(0),
            "dropout": F.dropout(x, 0.1, self.training),
            "tokenwise": x.cumsum(1),
        }
        out = self.out(mixed.get(self.flaw, x))[:, : 1 if self.flaw == "shape" else None]
        return (out, {"loss": out.sum(-1)}) if self.flaw == "name" else out


def gelu_mlp(original):
    """A description in place of a module, which keeps tensor parallelism."""
    from dataclasses import replace

    return replace(original, activation="gelu", width=original.width // 2)


class NormalisedRule(UpdateRule):
    def update(self, weights, grad, moments, lr, weight_decay, step):
        weights.sub_(grad / grad.norm(), alpha=lr)


class FirstLayerMomentum(UpdateRule):
    moments = ("velocity",)

    def claims(self, spec):
        return spec.layer == 0

    def update(self, weights, grad, moments, lr, weight_decay, step):
        weights.sub_(moments["velocity"].mul_(0.5).add_(grad) / step, alpha=lr)


class GlobalNorm(torch.optim.Optimizer):
    """One tensor's update depends on all the others, and it counts in its groups."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        norm = torch.cat([p.grad.flatten() for group in self.param_groups for p in group["params"]]).norm()
        for group in self.param_groups:
            group["count"] += 1
            for param in group["params"]:
                param.sub_(param.grad / norm / group["count"], alpha=group["lr"])


class Forgetful(torch.optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["lr"] /= self.calls
        super().step()


class Average(Callback):
    """Keeps a running mean of one tensor, blends it back in, and draws random numbers."""

    NAME = "model.layers.1.self_attn.k_proj.weight"

    def __init__(self, api_key=None, each_rank=False):
        self.mean, self.each_rank = None, each_rank

    def on_start(self, trainer):
        self.rank = trainer.rank if self.each_rank else 0
        Path(trainer.run_dir, f"started-{trainer.rank}").touch()

    def after_step(self, trainer, metrics):
        now = trainer.weights.get(self.NAME)
        self.mean = now if self.mean is None else self.mean.lerp(now, 0.5)
        trainer.weights.set(self.NAME, self.mean + 0.01 * torch.randn_like(now))
        if trainer.rank == trainer.world_size - 1 and trainer.step % 2:
            return {"mine/norm": self.mean.norm()}

    def on_end(self, trainer):
        Path(trainer.run_dir, f"ended-{trainer.rank}").write_text(str(trainer.finished))

    def state_dict(self):
        return {"mean": self.mean, "rank": getattr(self, "rank", 0)}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class Misnamed:
    def on_step_end(self, trainer, metrics):
        pass


class Failing(Callback):
    def after_step(self, trainer, metrics):
        if trainer.rank == trainer.world_size - 1 and trainer.step == 2:
            raise PermissionError("my own words")


def read_ids(file, offset=0):
    for line in file:
        yield [int(word) + offset for word in line.split()]


def read_dialogues(file):
    for line in file.read().decode().splitlines():
        question, answer = line.split("|")
        yield {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
