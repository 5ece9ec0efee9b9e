# `python train.py --help` lists every key with its default and meaning.
defaults:
  - schema
  - _self_
  - optim: adamw
  - model: tiny
  - data: demo
  - objective: lm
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
    template: |
      Hydratron trains language models on Megatron-Core.

        python train.py +experiment=NAME [key=value ...]
        python train.py -m +experiment=NAME optim.lr=1e-3,3e-3

      Once it is installed, `hydratron train` does the same from any folder.
      `--cfg job` prints the config that a command composes, and `--hydra-help` lists Hydra's flags.

      == Groups (group=choice) ==

      $APP_CONFIG_GROUPS
      == Keys, with the defaults that groups and experiments start from ==

      ${keys_help:}
