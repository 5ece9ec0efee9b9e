"""python train.py +experiment=tiny [key=value ...]

Hydra composes the config, and each rank then runs `train` in src/hydratron/train/recipe.py: start there.
"""

from hydratron.cli.app import main

if __name__ == "__main__":
    main()
