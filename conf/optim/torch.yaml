# Any torch optimizer: optim.torch._target_=torch.optim.SGD optim.torch.momentum=0.9
kind: torch
weight_decay: null
