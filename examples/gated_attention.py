"""An attention: each head's output passes a sigmoid gate (arXiv 2505.06708).

python train.py +experiment=tiny code.dir=examples model.attention._target_=gated_attention.GatedAttention
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


class GatedAttention(nn.Module):
    """Its projections have Llama's names, so those of a pretrained Llama are loaded into them."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, heads, self.head_dim = config.hidden_size, config.num_attention_heads, config.head_dim
        self.q_proj = nn.Linear(hidden, heads * self.head_dim, bias=False)
        self.k_proj = nn.Linear(hidden, config.num_key_value_heads * self.head_dim, bias=False)
        self.v_proj = nn.Linear(hidden, config.num_key_value_heads * self.head_dim, bias=False)
        self.o_proj = nn.Linear(heads * self.head_dim, hidden, bias=False)
        self.gate = nn.Linear(hidden, heads, bias=False)
        nn.init.zeros_(self.gate.weight)  # so that it begins as plain attention

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> tuple[Tensor, dict]:
        # Each is [rows, heads, positions, head size].
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
        gates = 2 * self.gate(x).sigmoid()  # [rows, positions, heads]
        return self.o_proj((heads * gates[..., None]).flatten(2)), {"gate": gates.mean(-1)}
