"""Tests the HTML report in Chromium."""

import json
import shutil

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

import search
from search.storage.run_directory import RunDirectory
from search.storage.trial_store import TrialStore
from tests.search.browser import open_report, start_chromium

INJECTED_HTML = '</script><img src=x onerror="document.title=1"><a href="x">link</a>'


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as driver:
        yield driver


def find_elements(browser, selector):
    return browser.find_elements("css selector", selector)


def test_a_click_on_a_point_shows_its_plan_and_how_to_export_it(browser, finished):
    open_report(browser, finished[0] / "report.html")
    point = search.front(finished[0]).by_family()["lbc"][0]
    Select(find_elements(browser, "#trial")[0]).select_by_visible_text(str(point.trial))
    assert "anchors" in find_elements(browser, "#layers")[0].text
    front = search.front(finished[0]).front
    front_trace = find_elements(browser, "#front .trace")[-2]  # the last one highlights the selection
    fastest_marker = front_trace.find_elements("css selector", ".point")[-1]
    ActionChains(browser).move_to_element(fastest_marker).pause(0.2).click().perform()
    # Two markers may overlap.
    trials = search.front(finished[0]).trials
    options = [f"--trial {point.trial} " for point in trials if point.speedup > 0.9 * front[-1].speedup]
    WebDriverWait(browser, 5).until(
        lambda _: any(option in find_elements(browser, "#command")[0].text for option in options)
    )
    assert "lbc" not in find_elements(browser, "#layers")[0].text and not browser.get_log("browser")


def test_the_axis_switches_and_every_figure_is_drawn(browser, finished):
    open_report(browser, finished[0] / "report.html")
    for button, title in zip(
        find_elements(browser, "#axes button"), ("speedup", "latency", "MACs", "size"), strict=True
    ):
        button.click()
        assert title in find_elements(browser, "#front .xtitle")[0].text
    assert all(find_elements(browser, f"#{plot} .point") for plot in ("front", "macs", "progress", "classes"))
    assert (
        find_elements(browser, "#front .yerror")
        and find_elements(browser, "figure img")[0].get_property("naturalWidth") > 160
    )


def test_the_page_fits_a_narrow_dark_window(browser, finished):
    open_report(browser, finished[0] / "report.html", 380, "dark")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 380
    assert (
        find_elements(browser, "#front .main-svg")[0].value_of_css_property("background-color") == "rgba(15, 19, 24, 1)"
    )


def test_class_names_and_failure_causes_are_escaped(browser, finished, tmp_path):
    directory = RunDirectory(shutil.copytree(finished[0], tmp_path / "it's"))
    baseline_config = directory.read_baseline_config().model_dump(mode="json")
    baseline_config["classes"] = [f"{index}{INJECTED_HTML}" for index in range(10)]
    (directory.data / "inputs.json").write_text(json.dumps(baseline_config))
    store = TrialStore(directory)
    store.fail_trial(store.start_trial(store.specs[1]), INJECTED_HTML)
    open_report(browser, search.report(directory.path))
    assert (
        INJECTED_HTML in find_elements(browser, "#failures")[0].text
        and "<img" in find_elements(browser, "#classes")[0].text
    )
    assert browser.title.startswith("it's") and not find_elements(browser, "a, img[onerror]")
