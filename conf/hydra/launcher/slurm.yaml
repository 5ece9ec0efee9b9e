# python train.py -m hydra/launcher=slurm hydra.launcher.partition=... hydra.launcher.nodes=2 +experiment=...
# Needs the `slurm` extra. Each task is one rank. More in docs/sweeps.md.
defaults:
  - submitit_slurm

name: hydratron
nodes: 1
gpus_per_node: 8
tasks_per_node: ${.gpus_per_node}
cpus_per_task: 8
timeout_min: 240
signal_delay_s: 300  # time to finish a step and save
max_num_timeout: 100
stderr_to_stdout: true
additional_parameters:
  requeue: true
setup:
  # Left over from the allocation, if any, in which the command was typed.
  - unset MASTER_ADDR MASTER_PORT SLURM_CPU_BIND SLURM_CPU_BIND_LIST SLURM_CPU_BIND_TYPE SLURM_STEP_NUM_TASKS
  # Ends the ranks that still wait for a failed one. Rank 0 may outlive the others while wandb uploads.
  - export SLURM_WAIT=300
