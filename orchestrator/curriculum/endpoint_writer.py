"""Generates the skill writer's replies with an OpenAI-compatible endpoint."""

import asyncio
import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.config import WorkerConfig
from orchestrator.errors import FatalError, Outage
from orchestrator.inference.endpoint_worker import EndpointClient
from skills.errors import WriterError
from skills.settings import WriterConfig
from skills.writer import CARD_SCHEMA, CompleteFunction, drop_incomplete_field

KEY_VARIABLE = "R2ORCH_WRITER_KEY"
"""OPENAI_API_KEY is not used, because it would be sent to whichever server `skills.writer.url` names."""
_TEMPERATURE = 0.3
_logger = logging.getLogger(__name__)


def build_endpoint_completer(config: WriterConfig, policy_api: WorkerConfig | None = None) -> CompleteFunction:
    """Use the endpoint `config.url`, or else `policy_api`, whose key is never sent to another server."""
    if policy_api and policy_api.url and (config.kind == "base" or not config.url):
        api = replace(policy_api, model=policy_api.model if config.kind == "base" else config.model or policy_api.model)
    else:
        api = WorkerConfig(config.model, config.url, KEY_VARIABLE if KEY_VARIABLE in os.environ else None)
    client = EndpointClient(replace(api, reply_tokens=config.reply_tokens), "skills.writer")

    async def request_reply(prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        response = await client.request_completion(messages, config.reply_tokens, _TEMPERATURE, json_schema=CARD_SCHEMA)
        if not response.truncated:
            return response.text
        try:
            client.report_truncation(response)
        except Outage as error:  # The replies to the other prompts are still usable.
            _logger.warning("%s", error)
        return drop_incomplete_field(response.text)

    async def request_replies(prompts: Sequence[str]) -> list[str | BaseException]:
        return await asyncio.gather(*map(request_reply, prompts), return_exceptions=True)

    def complete_prompts(prompts: Sequence[str]) -> list[str]:
        """Return an empty reply for each failed request, or raise `WriterError` if all of them failed."""
        results = asyncio.run(request_replies(prompts))
        errors = [result for result in results if isinstance(result, BaseException)]
        for error in errors:
            if not isinstance(error, Outage | FatalError):
                raise error
        if errors:
            _logger.warning("The writer's endpoint failed on %d of %d cards (%s)", len(errors), len(results), errors[0])
            if len(errors) == len(results):
                raise WriterError from errors[0]
        return [result if isinstance(result, str) else "" for result in results]

    return complete_prompts
