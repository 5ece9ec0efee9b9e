"""python train.py +experiment=tiny [key=value ...]"""

from hydratron.cli.app import main

if __name__ == "__main__":
    main()
