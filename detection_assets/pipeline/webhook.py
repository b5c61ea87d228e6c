"""Telling the user's webhook of promotions and failures."""

import html
import json
import logging
import os
import re
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from detection_assets.pipeline.dataset import DatasetPipeline
from detection_assets.project import Project
from detection_assets.settings.base import from_environment
from detection_assets.state.registry import Release

UI_VARIABLE = "DETECTION_UI_URL"  # `detection-assets ui` sets it
_LONGEST_TEXT = 1500  # Discord takes 2,000 characters in all


def announce(dataset: DatasetPipeline, log: logging.Logger, decision: Release, run_id: str | None = None) -> None:
    """Log a decision, and post it if it puts a bundle in service."""
    text = f"{dataset.name}/{decision.model} {decision.version} was {decision.decision}: {decision.reason}"
    log.info(text)
    if decision.bundle:
        details = {"dataset": dataset.name, "model": decision.model, "version": decision.version}
        post(dataset.project, log, decision.decision, text, run_id, **details)


def post(project: Project, log: logging.Logger, event: str, text: str, run_id: str | None, **details: str) -> None:
    """A webhook that is down never fails a run."""
    if not project.webhook:
        return
    target = from_environment(project.webhook)
    if not target.startswith(("http://", "https://")):
        log.warning(f"The webhook was not called: {project.webhook} does not hold an http or https URL")
        return
    link = None
    if run_id:
        link = f"{(project.ui_url or os.environ.get(UI_VARIABLE) or 'http://127.0.0.1:3000').rstrip('/')}/runs/{run_id}"
        details |= {"run_id": run_id, "run_url": link}
    # Discord refuses Python's own user agent.
    headers = {"Content-Type": "application/json", "User-Agent": "detection-assets"}
    try:
        body = {"event": event, **details, **message(urlsplit(target).path, text[:_LONGEST_TEXT], link)}
        urllib.request.urlopen(urllib.request.Request(target, json.dumps(body).encode(), headers), timeout=10).close()
    except (OSError, HTTPException, ValueError) as error:
        # Not the error's own text, which can quote the URL, and that is often a secret.
        log.warning(f"The webhook could not be reached ({type(error).__name__} {getattr(error, 'code', '')})")


def message(path: str, text: str, link: str | None) -> dict[str, Any]:
    """In the form of the chat service whose URLs have such a path. No name in `text` can mention anyone."""
    linked = f"{text}\n{link}" if link else text
    if re.match(r"/api/(v\d+/)?webhooks/[^/]+/[^/]+/?$", path):  # Discord
        return {"text": text, "content": linked, "allowed_mentions": {"parse": []}}
    if re.match(r"/(services|triggers)/", path) or path.endswith("/slack"):
        return {"text": html.escape(text, quote=False) + (f"\n<{link}|Open the run>" if link else "")}
    if re.search(r"/webhookb2/|/workflows/[^/]+/triggers/", path):  # Teams
        card = {
            "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
            "type": "AdaptiveCard",
            "version": "1.2",
            "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}],  # it reads no markdown
            "actions": [{"type": "Action.OpenUrl", "title": "Open the run", "url": link}] if link else [],
        }
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
        return {"text": text, "type": "message", "attachments": [attachment]}
    return {"text": linked}
