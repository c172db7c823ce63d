"""Prepares the weights that RL starts from: collects a teacher's traces, scores the base model, and runs SFT.

Each stage leaves its result in the run directory, so a second call does only what is missing.
"""

import gc
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from orchestrator.config import EvalConfig
from orchestrator.models.adapters import is_adapter
from orchestrator.models.policy import load_pretrained
from orchestrator.reporting.scores import format_score, read_score
from orchestrator.runtime.files import write_atomically, write_jsonl
from orchestrator.serving.evaluation_rollouts import Evaluation
from orchestrator.serving.stored_agent import find_model, get_base_model
from orchestrator.storage.run_directory import PRE_RL_CYCLE, RunDirectory
from orchestrator.warm_start.inputs import WarmStartInputs
from orchestrator.warm_start.teacher import collect_teacher_traces


def prepare_initial_weights(inputs: WarmStartInputs, run_directory: RunDirectory) -> str:
    """Return the name or the directory of the model that RL starts from."""
    model_name = inputs.config.model.name or ""
    if run_directory.has_weights:
        return get_base_model(run_directory, model_name)

    trained_digests = find_model(model_name).read_trained_digests() if model_name else set()
    model = tokenizer = None
    if inputs.config.warm_start.is_enabled:
        model, tokenizer, sft_digests = _run_sft_stages(inputs, run_directory)
        trained_digests |= sft_digests
    elif is_adapter(model_name):
        # The adapter is merged once, because vLLM and this run's new adapter need full weights.
        model, tokenizer = load_pretrained(model_name, torch.float32)

    rows = [{"cycle": PRE_RL_CYCLE, "tasks": sorted(trained_digests)}] if trained_digests else []
    write_jsonl(run_directory.trained_tasks_path, rows)
    if model is not None and tokenizer is not None:
        with write_atomically(run_directory.warm_start_path) as partial_directory:
            model.save_pretrained(partial_directory)
            tokenizer.save_pretrained(partial_directory)
    return get_base_model(run_directory, model_name)


def _run_sft_stages(
    inputs: WarmStartInputs, run_directory: RunDirectory
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, set[int]]:
    """Return the result of `train_sft_model`. Traces are read first, so that a bad file fails before any scoring."""
    from orchestrator.warm_start.sft import TraceSelection, sample_traces, train_sft_model

    settings = inputs.config.warm_start
    selection = TraceSelection()
    if settings.teacher.url:
        collect_teacher_traces(inputs, run_directory.teacher_eval_path)
        selection = sample_traces(inputs, run_directory.teacher_eval_path)
    elif settings.path:
        selection = sample_traces(inputs, Path(settings.path).expanduser())
    _score_base_model(inputs, run_directory.base_eval_path)
    return train_sft_model(inputs, selection)


def _score_base_model(inputs: WarmStartInputs, directory: Path) -> None:
    """Score the model before SFT on the held-out tasks, under the run's prompts and limits."""
    config = replace(inputs.config, eval=EvalConfig())
    terminal = inputs.terminal
    if not (config.model.name and inputs.pool.heldout):
        return
    stored_agent = replace(find_model(config.model.name), prompts=inputs.prompts)
    evaluation = Evaluation(config, stored_agent, inputs.pool.families, inputs.pool.heldout)
    evaluation_id = evaluation.compute_id()
    if evaluation.read_stored_id(directory) not in (None, evaluation_id):
        shutil.rmtree(directory)  # It holds the results of an abandoned start with other settings.
    with evaluation.claim_directory(directory, evaluation_id):
        evaluation.collect_results(directory, lambda text: terminal.report_progress(f"base model: {text}"))
    if score := read_score(directory):
        terminal.log_message(f"The base model scores {format_score(score)} on {score['tasks']} held-out tasks.")
    gc.collect()
    torch.cuda.empty_cache()
