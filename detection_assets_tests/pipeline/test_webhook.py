"""The bodies are checked against what each service documents. No real service is called."""

import logging

import pytest

from detection_assets.pipeline import webhook
from detection_assets_tests.support import write_project

RUN = "https://dagster.example/runs/42"


@pytest.fixture
def posted(tmp_path, receiver):
    url, bodies = receiver

    def post(path, text="a <!channel> & @everyone"):
        data = write_project(tmp_path, {"webhook": url + path, "ui_url": "https://dagster.example/"}, path="data")
        webhook.post(data.project, logging.getLogger(), "promoted", text, "42")
        return bodies.pop()

    return post


def test_discord_gets_content_that_fits_and_mentions_nobody(posted):
    body = posted("/api/webhooks/1/token", "x" * 5000)
    assert len(body["content"]) <= 2000
    assert body["content"].endswith(RUN)
    assert body["allowed_mentions"] == {"parse": []}


def test_slack_gets_escaped_text_and_its_own_kind_of_link(posted):
    assert posted("/services/T/B/token")["text"] == f"a &lt;!channel&gt; &amp; @everyone\n<{RUN}|Open the run>"


@pytest.mark.parametrize("path", ["/webhookb2/a/IncomingWebhook/b", "/workflows/a/triggers/manual/paths/invoke?sig=b"])
def test_teams_gets_an_adaptive_card(posted, path):
    body = posted(path)
    [attachment] = body["attachments"]
    assert (body["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert attachment["content"]["actions"][0]["url"] == RUN


def test_any_other_receiver_gets_the_fields(posted):
    assert posted("/hook", "done") == {"event": "promoted", "text": f"done\n{RUN}", "run_id": "42", "run_url": RUN}
