"""Phi-3 and Phi-4: Mistral with fused projections, and perhaps partial rotary positions and LongRoPE."""

from hydratron.model.families import Family, llama, mistral
from hydratron.model.naming import Naming

MODULES = {
    **llama.MODULES,
    "qkv": (llama.LAYER + "self_attn.qkv_proj",),
    "fc1": (llama.LAYER + "mlp.gate_up_proj",),
}

FAMILY = Family(
    mistral.FAMILY.describe,
    mistral.FAMILY.fields | {"original_max_position_embeddings"},
    Naming(MODULES),
    partial_rotary=True,
)
