"""Telling the user's webhook of promotions and failures."""

import json
import logging
import urllib.request
from http.client import HTTPException

from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.settings.base import from_environment
from detection_assets.state.registry import Release


def announce(dataset: DatasetPipeline, log: logging.Logger, decision: Release) -> None:
    """Log a decision, and post it if it puts a bundle in service."""
    text = f"{dataset.name}/{decision.model} {decision.version} was {decision.decision}: {decision.reason}"
    log.info(text)
    if decision.bundle:
        details = {"dataset": dataset.name, "model": decision.model, "version": decision.version}
        post(dataset.project.webhook, log, decision.decision, text, **details)


def post(url: str | None, log: logging.Logger, event: str, text: str, **details: str) -> None:
    """Post JSON whose `text` suits chat services. A webhook that is down never fails a run."""
    if not url:
        return
    target = from_environment(url)
    if not target.startswith(("http://", "https://")):
        log.warning(f"The webhook was not called: {url} does not hold an http or https URL")
        return
    body = json.dumps({"event": event, "text": text, **details}).encode()
    try:
        urllib.request.urlopen(
            urllib.request.Request(target, body, {"Content-Type": "application/json"}), timeout=10
        ).close()
    except (OSError, HTTPException, ValueError) as error:
        # Not the error's own text, which can quote the URL, and that is often a secret.
        log.warning(f"The webhook could not be reached ({type(error).__name__} {getattr(error, 'code', '')})")
