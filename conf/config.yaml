# Every key and its default: `python train.py --cfg job`. What they mean: docs/configuration.md.
defaults:
  - schema
  - _self_
  - optim: adamw
  - model: tiny
  - data: demo
  - distributed: default
  - timers: phases
  # Hydratron writes train.log and .hydra/ itself, once it has accepted the job.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: redacted

run_dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${now:%f}

hydra:
  output_subdir: null
  job:
    name: train
    chdir: false
  run:
    dir: ${with_home:${run_dir}}
  sweep:
    dir: ${with_home:${run_dir}}
    subdir: ${job_folder:}
  callbacks:
    sweep:
      _target_: hydratron.sweeps.supervisor.BeginSweep
  help:
    app_name: Hydratron
    header: |
      Hydratron trains language models on Megatron-Core.

        python train.py +experiment=NAME [key=value ...]
        python train.py -m +experiment=NAME optim.lr=1e-3,3e-3

      Once it is installed, `hydratron train` does the same from any folder.
