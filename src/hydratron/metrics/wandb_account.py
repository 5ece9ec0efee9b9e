"""What the user has told wandb itself: through `wandb login`, `wandb init`, `wandb offline` or variables."""

from typing import Any


def own_settings() -> Any:
    from wandb.sdk import wandb_setup

    return wandb_setup.singleton().settings


def has_credentials() -> bool:
    """Looks where wandb would, without the prompt or the network call that it would make."""
    from wandb.sdk.lib import wbauth

    settings = own_settings()
    given = settings.api_key or settings.identity_token_file
    return bool(given or wbauth.read_netrc_auth(host=settings.base_url))


def own_mode() -> str:
    mode = own_settings().mode
    return {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}.get(mode, "online")


def own_project() -> str:
    return own_settings().project or "hydratron"
