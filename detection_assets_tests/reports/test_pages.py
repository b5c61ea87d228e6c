import json
import re

import pytest

from detection_assets.pipeline import labelling, outputs
from detection_assets.pipeline.model import ModelPipeline
from detection_assets.reports.pages import markdown_table
from detection_assets_tests.support import run_data, voc_image, voc_object, write, write_project

HOSTILE = "<script>alert(1)</script>"
PHONE = 390


@pytest.fixture
def opened(browser):
    """Opens a file on a phone with no network, and fails the test on any error, dialog or request."""
    context, complaints = browser.new_context(offline=True, viewport={"width": PHONE, "height": 800}), []
    page = context.new_page()
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("request", lambda request: request.url.startswith("http") and complaints.append(request.url))
    for event in ("pageerror", "dialog"):
        page.on(event, complaints.append)
    yield lambda path: page.goto(path.as_uri()) and page
    assert complaints == []


@pytest.fixture(scope="module")
def pages(trained):
    """The folder of all its pages."""
    trained.profile(), ModelPipeline(trained, "grid").report(), outputs.leaderboard(trained)
    labelling.suspects(trained)
    return trained.reports.folder


def style(locator, name):
    return locator.first.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3


@pytest.mark.parametrize("name", ["grid", "profile", "leaderboard", "suspects"])
def test_a_page_is_small_and_linked_and_suits_a_phone_the_dark_and_paper(pages, opened, name):
    path = pages / f"{name}.html"
    page = opened(path)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE
    assert len(re.sub(r"data:image/[^\"]+", "", path.read_text())) < 500_000
    assert page.locator(".chart").count() == page.locator(".chart:has(polyline, .bars i, .matrix td)").count()
    assert not re.search(r"`|\bnan\b|\bNone\b|\d\.\d{7}", page.inner_text("main"))

    links = {link.get_attribute("href") for link in page.locator("a[href]").all()}
    assert {"champion.html", "leaderboard.html", "profile.html", "suspects.html", "grid.html"} <= links
    assert all((pages / link).exists() for link in links)

    shades = []
    for medium, scheme in [("screen", "light"), ("screen", "dark"), ("print", "dark")]:
        page.emulate_media(media=medium, color_scheme=scheme)
        shades.append([brightness(style(page.locator("body"), part)) > 128 for part in ("backgroundColor", "color")])
    assert shades == [[True, False], [False, True], [True, False]]


def test_the_pages_agree_on_service_and_the_data_version(pages, opened):
    report = opened(pages / "champion.html").inner_text("main")
    assert "In service. Promoted on" in report
    assert "No floors are set" in report
    assert "The weakest class is" in report
    version = re.search(r"Data version\s+(\w{16})", report)[1]
    assert f"Data version {version}" in opened(pages / "profile.html").inner_text("main")
    assert re.match(r"grid \w{16} is in service", opened(pages / "leaderboard.html").inner_text(".standing"))


def test_the_gallery_filters_and_enlarges_and_names_stay_text(pages, opened, shapes):
    page = opened(pages / "profile.html")
    cards = page.locator(".cards figure")
    holding = cards.filter(has=page.locator(f".labels [data-class='{HOSTILE}']")).count()
    assert 0 < holding < cards.count()
    page.get_by_label("Class").last.select_option(HOSTILE)
    assert cards.filter(visible=True).count() == holding

    cards.filter(visible=True).first.get_by_label("Enlarge").click()
    assert page.inner_text("dialog figcaption span").startswith(str(shapes))
    assert page.locator("dialog .labels path").first.is_visible()
    page.keyboard.press("Escape")
    page.get_by_role("checkbox", name="Labels").uncheck()
    assert page.locator(".labels:visible").count() == 0


def test_a_class_has_one_colour_on_every_page(pages, opened):
    colours = set()
    for name in ("grid", "profile"):
        page = opened(pages / f"{name}.html")
        keys = page.locator(".key", has_text=HOSTILE).locator("i")
        shapes = page.locator(f"svg:not(.compared) .labels [data-class='{HOSTILE}'], .detections [data-class^='<']")
        colours |= {style(key, "backgroundColor") for key in keys.all()} | {style(g, "color") for g in shapes.all()}
    assert len(colours) == 1


def test_a_threshold_can_be_moved_and_gives_its_setting(pages, opened, trained):
    row = (page := opened(pages / "grid.html")).locator("#thresholds tbody tr", has_text=HOSTILE)
    metrics = ModelPipeline(trained, "grid").metrics().table().query("split == 'val' and class_name == @HOSTILE")
    served = metrics.set_index("metric").value[["score_threshold", "recall"]]
    threshold, _, recall, _ = row.locator("td").all_inner_texts()[2:]
    assert [float(threshold), float(recall)] == pytest.approx(served.tolist(), abs=0.001)

    row.get_by_role("slider").press("End")
    assert row.locator("td").all_inner_texts()[2:] == ["off", "–", "0.000", "0"]
    assert page.inner_text(".choice code") == f"score_thresholds: {{{json.dumps(HOSTILE)}: 1}}"


def test_a_blocked_profile_says_so_sorts_and_prints_every_problem(tmp_path, opened):
    for number in range(45):
        file = voc_image(tmp_path / "data", f"i{number}", voc_object("bär" if number else "rare"))
        if number >= 15:
            write(file, "<annotation>")
    data = write_project(tmp_path, path="data")
    run_data(data)
    page = opened(data.profile()[1])
    assert page.inner_text(".standing") == "The audit fails, so training is blocked."
    assert re.search(r"30 of 45 images.*raise max_dropped.*'rare'", page.inner_text("#findings"), re.DOTALL)

    files = page.locator("#problems tbody td:first-child")
    for first in ("i15.xml", "i44.xml"):
        page.locator("#problems").get_by_role("button", name="File").click()
        assert files.first.inner_text().endswith(first)

    page.emulate_media(media="print")
    assert files.count() == 30
    assert page.locator("#problems .scroll").evaluate("box => box.scrollHeight - box.clientHeight") == 0
    assert page.locator(".legend .key", has_text="bär").is_visible()


def test_names_stay_text_in_markdown():
    assert markdown_table([{"name": "a|b\n![x](http://y) <i>"}]).splitlines()[2] == r"| a\|b \!\[x\](http\://y) \<i\> |"
