"""Pages as headless Chromium shows them."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
# An SVG file goes through the browser's XML parser, as it does when it is opened.
PROBE = """<script id="probe">
const file = %s;
if (file) document.documentElement.append(new DOMParser().parseFromString(file, "image/svg+xml").documentElement);
const box = (each) => { const r = each.getBoundingClientRect(); return [r.left, r.top, r.right, r.bottom] };
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const found = {
  intruders: all("script:not(#probe), img, iframe, parsererror").length,
  fetched: performance.getEntriesByType("resource").length,
  figure: box(document.querySelector("svg")),
  texts: all("svg text").map((x) => x.textContent),
  smallest: Math.min(...all("svg text").map((x) => parseFloat(getComputedStyle(x).fontSize) * x.getScreenCTM().a)),
  places: all("svg text").map(box),
  boxes: all(".box").map((x) => [box(x.querySelector("rect")), all("text", x).map(box)]),
  links: all("svg a").map((x) => document.querySelector(x.getAttribute("href")).textContent),
};
document.documentElement.setAttribute("data-found", JSON.stringify(found));
</script>"""  # noqa: E501


def shown(text, folder, width=1366):
    """Return what the browser makes of the text of an HTML page or an SVG file."""
    is_svg = text.lstrip().startswith(("<svg", "<?xml"))
    probe = PROBE % json.dumps(text if is_svg else None).replace("<", "\\u003c")
    page = folder / "probed.html"
    page.write_text(('<!doctype html><meta charset="utf-8">' if is_svg else text) + probe, "utf-8")
    settings = f"--user-data-dir={folder / 'browser'}", f"--window-size={width},768", "--dump-dom"
    dom = subprocess.run(
        [CHROMIUM, *FLAGS, *settings, page.as_uri()], capture_output=True, check=True, timeout=120
    ).stdout.decode()
    return json.loads(html.unescape(re.search('data-found="(.*?)"', dom)[1]))


def overlap(a, b, slack=1):
    return min(a[2], b[2]) - max(a[0], b[0]) > slack and min(a[3], b[3]) - max(a[1], b[1]) > slack


def encloses(outer, inner, slack=1):
    starts, ends = zip(outer[:2], inner[:2], strict=True), zip(inner[2:], outer[2:], strict=True)
    return all(a <= b + slack for a, b in (*starts, *ends))


def assert_tidy(found):
    """Nothing is run or fetched, each label lies in its box, and no two labels or boxes meet."""
    assert (found["intruders"], found["fetched"]) == (0, 0)
    assert all(encloses(found["figure"], place) for place in found["places"])
    assert all(encloses(box, label) for box, labels in found["boxes"] for label in labels)
    for group in [box for box, _ in found["boxes"]], found["places"]:
        assert not any(overlap(a, b) for n, a in enumerate(group) for b in group[:n])
