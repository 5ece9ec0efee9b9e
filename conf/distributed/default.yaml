# Data parallelism alone, with one rank per GPU.
nproc: null
