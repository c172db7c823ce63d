"""Defines the wandb workspace that `r2orch workspace` creates, with its panels in reading order."""

from typing import Any

_METRIC_PATTERNS_BY_SECTION = {
    "Progress": {
        "Held-out success, without and with skills": "^(zero_skill|with_skills)/success$",
        "Zero-skill success, with its interval": "^zero_skill/(success|low|high)$",
        "Training success by arm": "^train/success/",
    },
    "Skills": {
        "Library size by state": "^skills/(trial|active|withdrawn|rejected)$",
        "Benefit of each skill": "^skill/.*/benefit$",
        "95% interval of each benefit": "^skill/.*/(low|high)$",
    },
    "Proposer": {
        "Learnability": "^proposer/learnability$",
        "Proposed tasks by family and level": "^proposer/picked/",
    },
    "Recursion": {
        "Reward by depth": "^depth/.*/reward$",
        "Success by depth": "^depth/.*/success$",
        "Nodes by depth": "^depth/.*/nodes$",
    },
    "Health": {
        "Sampler-trainer KL": "^update/sampler_kl$",
        "Gradient norm": "^update/grad_norm$",
        "Cells that raised, and truncated replies": "^train/(raised|truncated)_share$",
    },
    "Speed": {
        "Tokens per second": "^speed/.*_per_s$",
        "Seconds by phase": "^seconds/",
        "MFU": "^speed/mfu$",
    },
}
"""For each section, the title of each line plot and the regular expression that selects its metrics."""
_TABLE_KEYS = ("tables/skills", "tables/decisions", "tables/trees")


def build_workspace(entity: str, project: str) -> Any:
    """Return an unsaved `wandb_workspaces` workspace for `entity`/`project`."""
    from wandb_workspaces.reports.v2 import LinePlot, WeavePanelSummaryTable
    from wandb_workspaces.workspaces import Section, Workspace, WorkspaceSettings

    sections = []
    for name, metric_patterns in _METRIC_PATTERNS_BY_SECTION.items():
        plots = [LinePlot(title=title, x="cycle", metric_regex=pattern) for title, pattern in metric_patterns.items()]
        sections.append(Section(name=name, panels=plots, is_open=True))
    tables = [WeavePanelSummaryTable(table_name=key) for key in _TABLE_KEYS]
    sections.append(Section(name="Tables", panels=tables, is_open=True))
    return Workspace(
        entity=entity,
        project=project,
        name="r2orch",
        sections=sections,
        settings=WorkspaceSettings(x_axis="cycle"),
    )
