"""hydratron dashboard: save the views to a wandb project, as a new workspace."""

import wandb
from pydantic import ValidationError

from hydratron.errors import UserError
from hydratron.metrics.wandb_account import has_credentials, own_mode, own_project, own_settings
from hydratron.report.workspace import build_workspace

WITHOUT_SERVER = "`hydratron report RUN_DIR` shows the same views without a server."


def run(project: str | None, entity: str | None, name: str, dry_run: bool) -> None:
    project = project or own_project()
    try:
        workspace = build_workspace(entity or own_settings().entity or "", project, name)
    except ValidationError as error:
        raise UserError(f"wandb refuses --name {name!r}: {error.errors()[0]['msg']}") from None
    if dry_run:
        for section in workspace.sections:
            titles = (getattr(panel, "title", "Config differences") for panel in section.panels)
            print("\n  ".join([section.name, *titles]))
        return
    if not has_credentials():
        raise UserError(
            f"wandb has no credentials: run `wandb login`, or set WANDB_API_KEY. {WITHOUT_SERVER}"
        )
    if (mode := own_mode()) != "online":
        raise UserError(f"wandb is set to {mode}: unset WANDB_MODE, or run `wandb online`. {WITHOUT_SERVER}")
    try:
        workspace.entity = workspace.entity or wandb.Api().default_entity
        url = workspace.save().url
    except Exception as error:  # the client raises many kinds, with no common base
        raise UserError(
            f"wandb did not save the workspace to the project {project}: {error}\n"
            "Check --entity and --project; a project exists once a run has been uploaded to it."
        ) from None
    print(url)
