import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hydratron.config.compose import compose
from hydratron.sweeps.folder import Record
from hydratron.sweeps.names import folder_name, settings_of


def name(text, swept=(), earlier=()):
    return folder_name(settings_of(text.split()), swept, earlier)


def after(text, swept=(), earlier=()):
    return Record(name(text, swept, earlier), "", settings_of(text.split()), list(swept), "")


def test_a_name_ignores_order_grid_and_operational_settings():
    alone = name("+experiment=tiny optim.lr=0.1")
    assert alone.startswith("experiment-tiny+optim.lr-0.1-")
    operational = (
        "run_dir=x distributed=sharded distributed.nproc=2 trainer.stop_at=3 trainer.time_limit=9 "
        "timers=trace trainer.micro_batch=1 trainer.log_every=2 checkpoint.every=2 wandb.mode=offline"
    )
    assert name(f"optim.lr=0.1 {operational} +experiment=tiny", ["optim.lr"]) == alone


@pytest.mark.parametrize("other", ["seed=1", "trainer.steps=7", "checkpoint.init_from=a", "~data.path"])
def test_what_changes_the_result_changes_the_name(other):
    assert name(f"optim.lr=0.1 {other}") != name("optim.lr=0.1")


def test_an_operational_axis_keeps_its_folders_as_it_grows_and_shrinks():
    axis = ["distributed.tp"]
    first = after("distributed.tp=1")
    both = [after(f"distributed.tp={size}", axis, [first]) for size in (1, 2)]
    assert both[0].folder == first.folder != both[1].folder
    assert name("distributed.tp=2 timers=trace", [], both) == both[1].folder
    assert name("distributed.tp=4", [], both) not in {record.folder for record in both}


def test_a_renewed_token_is_the_same_job():
    assert name("data.path=s3://me:old@bucket/a?key=1") == name("data.path=s3://me:new@bucket/a?key=2")


@settings(max_examples=50, deadline=None)
@given(st.text(), st.integers(0, 30))
def test_names_are_safe_bounded_and_distinct(value, count):
    fixed = {f"model.config.key{number}": "x" * 99 for number in range(count)}
    one, other = (folder_name(fixed | {"data.path": f"{root}/{value}"}, []) for root in "ab")
    assert one != other
    assert re.fullmatch(r"[A-Za-z0-9][\w.+-]{1,150}", one, re.ASCII)


def test_a_name_can_be_typed_as_an_override():
    folder = name("optim.lr=0.1 +model.config.layer_types=[a,b]")
    assert compose([f"checkpoint.init_from=sweep/{folder}"]).checkpoint.init_from == f"sweep/{folder}"
