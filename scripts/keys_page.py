"""Write docs/keys.md from the schema: python scripts/keys_page.py"""

from pathlib import Path

from hydratron.config.keys import config_keys

PAGE = Path(__file__).parent.parent / "docs/keys.md"
HEAD = """# Keys

`python train.py --help` prints this list too. The defaults are those that [groups and
experiments](configuration.md#groups) start from, and `--cfg job` shows what a command composes.
This page is generated from the schema by `scripts/keys_page.py`.

| key | default | meaning |
| --- | --- | --- |
"""


def page():
    return HEAD + "".join(f"| `{key.name}` | `{key.default}` | {key.meaning} |\n" for key in config_keys())


if __name__ == "__main__":
    PAGE.write_text(page())
