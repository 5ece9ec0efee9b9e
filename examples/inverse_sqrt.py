"""A schedule: the original Transformer's, which warms up and then falls with the step's square root.

python train.py +experiment=tiny code.dir=examples optim.schedule._target_=inverse_sqrt.inverse_sqrt
"""


def inverse_sqrt(step: int, steps: int, warmup: int = 25) -> float:
    return min(step / warmup, (warmup / step) ** 0.5)
