"""Headless Chromium, with no background traffic."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_BINARY_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    "--headless",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


def start_chromium():
    browser_path = next(filter(None, map(shutil.which, _BINARY_NAMES)), None)
    driver_path = shutil.which("chromedriver")
    assert browser_path and driver_path, (
        "The report's tests need Chromium and ChromeDriver: apt install chromium chromium-driver"
    )
    options = webdriver.ChromeOptions()
    options.binary_location = browser_path
    for flag in _FLAGS:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver_path))


def open_report(browser, path, width=1280, color_scheme="light"):
    """Load a report, and wait until its plots are drawn."""
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    media = {"features": [{"name": "prefers-color-scheme", "value": color_scheme}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
    browser.get("about:blank")
    browser.get(path.as_uri())
    WebDriverWait(browser, 30).until(lambda _: browser.find_elements("css selector", "#progress .point"))
