# Data parallelism that shards the optimizer and hides its communication: the usual choice on several GPUs.
zero: true
overlap: true
