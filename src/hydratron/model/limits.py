"""The sizes that bound scratch memory. The code that computes and the code that plans both read them."""

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}  # logits that the head holds at a time
MUON_BATCH_ELEMENTS = 1 << 26  # of the matrices that are orthogonalised together
WINDOW_QUERIES = 256  # queries that sliding-window attention takes at a time
DELTA_CHUNK = 64  # positions that the gated delta rule solves for at a time
