"""The `research` family: DeepDive's multi-hop questions, which need many searches of one corpus or service."""

from orchestrator.config import SourceConfig
from orchestrator.tasks.qa import Qa


class Research(Qa):
    name = "research"

    def __init__(self, config: SourceConfig, seed: int) -> None:
        super().__init__(config, seed)
        if not (config.options.get("corpus") or config.options.get("search_url")):
            self.unfit = "research needs a corpus or a service: set tasks.options.corpus or tasks.options.search_url"
