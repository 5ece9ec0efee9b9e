"""A seeded sample of the survey. `make survey` runs all of it."""

import random

import pytest

from tests.survey.checks import TYPES, survey

REFUSED = {
    "cpmant": "not causal",
    "prophetnet": "output layer",
    "reformer": "backward pass",
    "dory": "output layer",
}
# Their configs cannot be shrunk, or they need more than token ids.
NOT_ON_TEXT = ("assistant", "musicgen", "emu3", "mllama", "gemma3n", "dots3_note")
SAMPLE = random.Random(0).sample([each for each in TYPES if not any(part in each for part in NOT_ON_TEXT)], 8)


@pytest.mark.parametrize("model_type", sorted({*SAMPLE, *REFUSED, "qwen3_next", "bloom", "minimax"}))
def test_a_model_type_matches_transformers_or_is_refused_by_name(model_type, tmp_path):
    outcome = survey(model_type, tmp_path)
    assert (
        (model_type in outcome and REFUSED[model_type] in outcome)
        if model_type in REFUSED
        else outcome == "passes"
    )
