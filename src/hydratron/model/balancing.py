"""How strongly a run evens out its experts' load. A pretrained router is left alone unless asked."""

from hydratron.config.schema import ModelConfig
from hydratron.errors import UserError
from hydratron.model.description import Description
from hydratron.model.layers.experts import ROUTER_BIAS

BIAS_RATE = 1e-3  # DeepSeek-V3's


def balance_coefficient(cfg: ModelConfig, model: Description) -> float:
    if not model.standard.experts_per_token:
        if cfg.aux_loss:
            raise UserError("model.aux_loss balances experts, and this model has none")
        return 0.0
    if cfg.aux_loss is not None:
        return cfg.aux_loss
    is_asked = getattr(model.hf_config, "output_router_logits", False)  # as transformers reads it
    return (getattr(model.hf_config, "router_aux_loss_coef", None) or 0.0) * (is_asked or not cfg.pretrained)


def router_bias_rate(cfg: ModelConfig, model: Description) -> float:
    if cfg.router_bias_rate and not any(spec.role == ROUTER_BIAS for spec in model.arch.tensors):
        raise UserError("model.router_bias_rate needs the native layers of deepseek_v3 or glm4_moe; drop it")
    return BIAS_RATE * (not cfg.pretrained) if cfg.router_bias_rate is None else cfg.router_bias_rate
