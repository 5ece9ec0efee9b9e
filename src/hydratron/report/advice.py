"""Where a run's time went, in plain words, and which setting to try."""

from collections.abc import Iterator
from typing import NamedTuple

from hydratron.report.runs import Run
from hydratron.report.views import PHASE_KEYS

NOTABLE = 0.1  # the share of the time from which a cause is worth a change of settings
CHECKPOINT_NOTABLE = 0.05  # lower, as saving in the background should cost next to nothing
OTHER_PARTS = ("pipeline", "callbacks")  # shown apart from the rest of `other`


class Finding(NamedTuple):
    """A cause of lost time, with its share."""

    share: float
    cause: str
    advice: str


def phase_shares(run: Run) -> dict[str, float]:
    """They add up to 1. Steps that were timed without phases are left out."""
    seconds = {key.removeprefix("time/"): run.history.seconds.get(key, 0.0) for key in PHASE_KEYS}
    for part in OTHER_PARTS:
        if spent := run.history.seconds.get(f"time/other/{part}"):
            seconds |= {"other": seconds["other"] - spent, part: spent}
    total = sum(seconds.values())
    return {phase: spent / total for phase, spent in seconds.items()} if total else {}


def summary(run: Run) -> str:
    history, shares = run.history, phase_shares(run)
    if not history.last:
        return "This run has not logged a step."
    if not history.last["step"]:
        return "This run only evaluated, so there are no training steps to account for."
    if not shares:
        return "The phases of this run were not timed. Train with timers=phases to see where the time goes."
    largest = sorted(shares.items(), key=lambda item: -item[1])
    parts = ", ".join(f"{phase} {share:.0%}" for phase, share in largest if share >= 0.01)
    verdict = "" if findings(run) else " Nothing but the model's own computation stands out."
    return f"The steps took {duration(history.seconds.get('time/step', 0))}: {parts}.{verdict}"


def findings(run: Run) -> list[Finding]:
    """The costliest first."""
    if not run.history.last.get("step"):
        return []
    return sorted([*_within_steps(run), *_between_steps(run)], reverse=True)


def duration(seconds: float) -> str:
    units = ("days", 86400), ("hours", 3600), ("minutes", 60)
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("seconds", 1))
    return f"{seconds / size:,.1f} {unit}"


def _within_steps(run: Run) -> Iterator[Finding]:
    if not (shares := phase_shares(run)):
        return
    seconds, config = run.history.seconds, run.config
    total = sum(seconds.get(key, 0.0) for key in PHASE_KEYS)
    # All ranks wait for the slowest, so its time counts and not the mean.
    data = max(shares["data"], seconds.get("time_max/data", 0.0) / total)
    longest = sum(seconds.get(f"time_max/{phase}", 0.0) for phase in ("forward", "backward")) / total
    lag = longest - shares["forward"] - shares["backward"]

    if data >= NOTABLE:
        yield Finding(
            data,
            "Data-bound",
            f"Training waited for batches {data:.0%} of the time. Run `hydratron prepare` first, raise "
            "data.workers, or move data.cache_dir to a local disk.",
        )
    if (bubble := shares.get("pipeline", 0.0)) >= NOTABLE:
        yield Finding(
            bubble,
            "Pipeline bubble",
            f"Stages waited for each other {bubble:.0%} of the time. Give them more micro-batches with a "
            "lower trainer.micro_batch, raise distributed.vpp, or lower distributed.pp.",
        )
    if lag >= NOTABLE and run.history.slowest:
        yield _slow_rank(run, lag)
    if (saving := shares["checkpoint"]) >= CHECKPOINT_NOTABLE:
        background = "" if config.get("checkpoint.background", True) else "set checkpoint.background=true, "
        yield Finding(
            saving,
            "Checkpoint stalls",
            f"Saving stopped training for {saving:.0%} of the time. To save less often raise "
            f"checkpoint.every, {background}or put run_dir on a faster disk.",
        )
    if (evaluating := shares["eval"]) >= NOTABLE:
        yield Finding(
            evaluating,
            "Evaluation",
            f"It took {evaluating:.0%} of the time. Raise trainer.eval_every, or lower trainer.eval_tokens.",
        )
    # Waiting for a late rank also shows as gradient sync, and is no fault of the network.
    if (syncing := shares["grad_sync"] - max(lag, 0) - (data - shares["data"])) >= NOTABLE:
        overlap = "" if config.get("distributed.overlap") else "distributed.overlap=true, or "
        yield Finding(
            syncing,
            "Gradient sync",
            f"Exchanging gradients took {syncing:.0%} of the time, beyond any wait for late ranks. "
            f"Try {overlap}a larger trainer.global_batch, which exchanges them less often.",
        )
    if (updating := shares["optimizer"]) >= 2 * NOTABLE:
        zero = "" if config.get("distributed.zero") else "distributed.zero=true on several ranks, or "
        yield Finding(
            updating,
            "Optimizer",
            f"Updating the weights took {updating:.0%} of the time. Try {zero}a larger trainer.global_batch.",
        )
    if (calling := shares.get("callbacks", 0.0)) >= NOTABLE:
        yield Finding(
            calling,
            "Callbacks",
            f"Your callbacks took {calling:.0%} of the time. time/other/callbacks/NAME shows each one's.",
        )
    if (other := shares["other"]) >= 2 * NOTABLE:
        yield Finding(
            other,
            "Overhead",
            f"{other:.0%} of the time was in no phase. Raise trainer.log_every; timers=trace shows the rest.",
        )


def _slow_rank(run: Run, lag: float) -> Finding:
    rank, rows = run.history.slowest.most_common(1)[0]
    often, cost = rows / run.history.slowest.total(), f"Waiting for it cost {lag:.0%} of the time."
    if often < 0.75:
        advice = "Look for other jobs on these machines; timers=trace shows each rank's timeline."
        return Finding(lag, "Uneven ranks", f"The slowest rank keeps changing. {cost} {advice}")
    if run.config.get("distributed.pp", 1) > 1:
        advice = "Its stage may hold more layers or the output layer: try another distributed.pp."
    elif run.config.get("distributed.ep", 1) > 1:
        advice = "Its experts may get more tokens: raise model.aux_loss, or lower distributed.ep."
    else:
        advice = "Check its device for throttling and other jobs; timers=trace shows its timeline."
    slowest = f"Rank {rank} was the slowest in {often:.0%} of the logged steps."
    return Finding(lag, "A slow rank", f"{slowest} {cost} {advice}")


def _between_steps(run: Run) -> Iterator[Finding]:
    elapsed, stepping = run.history.last.get("perf/elapsed"), run.history.seconds.get("time/step")
    if elapsed and stepping and (lost := 1 - stepping / elapsed) >= 2 * NOTABLE:
        yield Finding(
            lost,
            "Start-up and restarts",
            f"They took {lost:.0%} of the {duration(elapsed)} that the run lasted, which is normal for a "
            "short one. If it crashes often, lower checkpoint.every to repeat fewer steps.",
        )
