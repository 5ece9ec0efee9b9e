# Python's own help topics and library source: nothing to download.
kind: demo
seq_len: 128
