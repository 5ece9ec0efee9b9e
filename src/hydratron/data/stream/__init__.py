"""The order of rows, the position in it, and the batches made of them."""
