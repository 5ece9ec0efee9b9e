"""Start a job's ranks on this machine, or join those that torchrun or Slurm started."""
