import pytest

from detection_assets.pipeline import outputs
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.reports.pages import markdown_table

HOSTILE = "<script>alert(1)</script>"


@pytest.fixture
def opened(browser):
    """Opens a file with no network, and fails the test on any error, dialog or request."""
    context, complaints = browser.new_context(offline=True, viewport={"width": 390, "height": 800}), []
    page = context.new_page()
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("request", lambda request: request.url.startswith("http") and complaints.append(request.url))
    for event in ("pageerror", "dialog"):
        page.on(event, complaints.append)
    yield lambda path: page.goto(path.as_uri()) and page
    assert complaints == []


@pytest.mark.parametrize(
    ("publish", "charts"),
    [
        (lambda data: ModelPipeline(data, "grid").report(), 8),
        (lambda data: data.profile(), 8),
        (outputs.leaderboard, 1),
    ],
    ids=["report", "profile", "leaderboard"],
)
def test_a_page_draws_its_charts_offline_and_fits_a_phone(trained, opened, publish, charts):
    path = publish(trained)[1]
    page = opened(path)
    assert page.locator(".chart").count() == page.locator(".chart:has(.trace, .hm image)").count() == charts
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert path.stat().st_size < 10_000_000


def test_names_stay_text_and_layers_toggle(trained, opened):
    page = opened(ModelPipeline(trained, "grid").report()[1])
    assert page.locator("td", has_text=HOSTILE).count() >= 1
    assert page.locator(".legendtext", has_text=HOSTILE).count() == 2
    assert page.locator(".layer.labels:visible").count() >= 6
    page.get_by_label("Labels (white)").uncheck()
    assert page.locator(".layer.labels:visible").count() == 0
    assert page.locator(".layer.detections:visible").count() >= 6


def test_names_stay_text_in_markdown():
    assert markdown_table([{"name": "a|b\n![x](http://y) <i>"}]).splitlines()[2] == r"| a\|b \!\[x\](http\://y) \<i\> |"
