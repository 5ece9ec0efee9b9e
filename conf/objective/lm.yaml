# Next-token cross-entropy.
kind: lm
