"""The project as a whole: its docs, the direction of its imports, and its wheel."""

import ast
import re
import shlex
import subprocess
import sys

import hydra
import pytest

from hydratron.config.compose import CONF_DIR, compose, register_defaults, with_open_keys
from hydratron.config.layout import choose_layout
from hydratron.config.schema import Config
from hydratron.model.description import describe, preset_shape
from scripts import keys_page
from tests.support import QUIET, ROOT, STEP_KEYS, assert_same_numbers, command, read_metrics

DOCS = "\n".join(path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
SECTIONS = "|".join([*Config.model_fields, "experiment"])


def documented_commands():
    """The overrides of each command, with the first value of any that is swept."""
    for line in re.findall(
        r"(?:train\.py|hydratron (?:train|plan|prepare)) +([^`#\n]*)", DOCS.replace("\\\n", " ")
    ):
        overrides = [word for word in shlex.split(line) if re.match(rf"\+?({SECTIONS})\b[\w.]*=", word)]
        if overrides and "--config-dir" not in line and "=NAME" not in line:
            yield [word if re.search(r"[{\[]", word) else word.split(",")[0] for word in overrides]


@pytest.mark.parametrize("overrides", list(documented_commands()), ids=" ".join)
def test_a_documented_command_is_valid(overrides):
    needs_no_data = "+experiment=llama3_8b" in overrides  # `plan` does without
    cfg = compose([*(["data.path=text"] if needs_no_data else []), *overrides])
    if (shape := preset_shape(cfg.model)) and cfg.distributed.nproc:
        assert (
            choose_layout(cfg, shape, cfg.distributed.nproc, cfg.data.seq_len).world == cfg.distributed.nproc
        )


def test_every_override_in_the_text_composes():
    overrides = set(re.findall(rf"`(\+?(?:{SECTIONS})\b[\w.]*=[\w./-]+)`", DOCS)) - {
        "model=nosuch",
        "+experiment=NAME",
    }
    assert len(overrides) > 10
    register_defaults()
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        for override in overrides:
            hydra.compose(
                "config", [("+" if override.startswith("data.sources.") else "") + with_open_keys(override)]
            )


def test_the_page_of_keys_is_current():
    assert keys_page.PAGE.read_text() == keys_page.page(), "run scripts/keys_page.py"


def test_every_link_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings], (
                page
            )


@pytest.mark.parametrize("name", sorted(path.stem for path in CONF_DIR.glob("experiment/*.yaml")))
def test_an_experiment_describes_a_model_that_fits_its_layout(name):
    on_demo = (
        "/data: demo" in (text := (CONF_DIR / f"experiment/{name}.yaml").read_text()) or "/data:" not in text
    )
    cfg = compose([f"+experiment={name}", *([] if on_demo else ["data.path=text"])])
    if cfg.model.kind == "preset":
        model = describe(cfg.model, None)
        choose_layout(cfg, model.shape, cfg.distributed.nproc or 1, cfg.data.seq_len)
        assert cfg.data.seq_len <= model.arch.max_positions
    assert cfg.optim.kind == ("adamw" if cfg.model.pretrained else "muon")


PACKAGES = (
    "cli sweeps launch train objectives evaluation plan report checkpoint optim model data metrics engine"
)
LAYERS = ["__main__", "api", *PACKAGES.split(), "run", "config", "waiting", "system", "errors", "__init__"]
FORBIDDEN = {"metrics": {"megatron"}} | {name: {"megatron", "torch"} for name in ("data", "run", "config")}


def test_imports_point_one_way():
    package = ROOT / "src/hydratron"
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else []
            modules += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for top, *rest in (module.split(".") for module in modules):
                assert top not in FORBIDDEN.get(own, ()), path
                imported = rest[0] if rest else "__init__"
                assert top != "hydratron" or LAYERS.index(imported) >= LAYERS.index(own), (path, rest)


def test_each_public_class_has_a_name_of_its_own_and_says_what_it_is():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src/hydratron").rglob("*.py"))
    classes = [
        each for tree in trees for each in tree.body if isinstance(each, ast.ClassDef) and each.name[0] != "_"
    ]
    assert len({each.name for each in classes}) == len(classes)
    assert [each.name for each in classes if not ast.get_docstring(each)] == []


@pytest.mark.slow
def test_the_wheel_trains_from_any_folder(small, tmp_path):
    def module(*arguments):
        subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)

    module("build", "--outdir", tmp_path / "dist", ROOT)  # the wheel is built from the source archive
    module("zipfile", "--extract", *tmp_path.glob("dist/*.whl"), tmp_path / "site")
    assert (tmp_path / "site/hydratron/conf/experiment/tiny.yaml").is_file()
    arguments = "train", "+experiment=tiny", *QUIET, *small, "run_dir=run"
    installed = {"script": "hydratron", "launcher": ["-m"], "env": {"PYTHONPATH": str(tmp_path / "site")}}
    status, output = command(*arguments, **installed, cwd=tmp_path)
    assert status == 0, output
    assert len(read_metrics(tmp_path / "run")) == 6
    assert str(tmp_path / "site") in (tmp_path / "run/.hydra/hydra.yaml").read_text()


ROW = {"step": 1, "val/loss": 1.0} | dict.fromkeys(STEP_KEYS, 1)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([], []),
        ([{"step": 1}], [{"step": 1}]),
        ([ROW], [ROW, ROW]),
        ([ROW], [ROW | {"train/aux_loss": -1}]),
        ([ROW | {"val/loss": None}], [ROW | {"val/loss": None}]),
        ([ROW], [ROW | {"train/loss": 1.001}]),
    ],
)
def test_the_comparison_of_runs_passes_nothing_empty_or_missing(rows, expected):
    assert_same_numbers([ROW], [ROW])
    with pytest.raises(AssertionError):
        assert_same_numbers(rows, expected)
