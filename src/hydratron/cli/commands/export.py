"""hydratron export: write a transformers folder."""

from pathlib import Path

from hydratron.checkpoint.export import export


def run(run_dir: Path, out_dir: Path, dtype: str | None) -> None:
    print(f"exported {export(run_dir, out_dir, dtype)} to {out_dir}")
