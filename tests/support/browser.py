"""Pages and Mermaid diagrams in headless Chromium. scripts/test-views installs both."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

MERMAID_VERSION = "11.17.2"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loopwright/views"
MERMAID = CACHE / f"mermaid-{MERMAID_VERSION}.min.js"
CLIENT_PACKAGES = [
    "@ag-ui/client@1.0.5",
    "@copilotkit/core@1.85.0",
    "@copilotkit/runtime@1.85.0",
    "@modelcontextprotocol/sdk@1.32.3",
]
CLIENTS = CACHE / "-".join(["clients", *(each.rpartition("@")[2] for each in CLIENT_PACKAGES)])
_QUIET = ["gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"]


def chromium_program():
    names = ["chromium", "chromium-browser", "google-chrome", "chrome"]
    return next(filter(None, map(shutil.which, names)), None)


def chromium(page, *flags):
    assert chromium_program(), "Chromium is not on PATH. Run scripts/test-views."
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [chromium_program(), "--headless", "--no-first-run", "--hide-scrollbars"]
        command += [f"--disable-{name}" for name in _QUIET] + ["--no-sandbox"] * as_root
        command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={profile}"]
        command += ["--virtual-time-budget=20000", *flags, Path(page).resolve().as_uri()]
        return subprocess.run(command, capture_output=True, timeout=150, check=True).stdout.decode()


@asynccontextmanager
async def driven_chromium():
    """Yield Chromium as Playwright drives it. It can reach no host but this one."""
    from playwright.async_api import async_playwright

    assert chromium_program(), "Chromium is not on PATH. Run scripts/test-views."
    flags = [f"--disable-{name}" for name in _QUIET]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(executable_path=chromium_program(), args=flags)
        try:
            yield browser
        finally:
            await browser.close()


def screenshot(page, picture, width, height, *flags):
    chromium(page, f"--screenshot={picture}", f"--window-size={width},{height}", *flags)


def evaluate(folder, body, script, *flags):
    """Return what the body of an async JavaScript function returns, on a page with this HTML."""
    page = folder / "probe.html"
    page.write_text(
        f"""{body}<script>(async () => {{ {script} }})().catch(error => ({{error: String(error)}}))
        .then(found => document.documentElement.dataset.found = JSON.stringify(found))</script>""",
        encoding="utf-8",
    )
    dom = chromium(page, "--dump-dom", "--window-size=1200,900", *flags)
    return json.loads(html.unescape(re.search(r'<html[^>]* data-found="([^"]*)"', dom)[1]))


def rendered(folder, sources, *flags):
    """Draw Mermaid sources, and return the labels and the number of arrows of each."""
    assert MERMAID.exists(), "Mermaid is not installed. Run scripts/test-views."
    script = """
        const found = [];
        for (const source of SOURCES) {
            const box = document.body.appendChild(document.createElement("div"));
            box.innerHTML = (await mermaid.render("d" + found.length, source)).svg;
            const texts = selector => [...box.querySelectorAll(selector)].map(x => x.innerText);
            found.push({
                boxes: texts(".node .nodeLabel"),
                flows: texts(".cluster-label .nodeLabel"),
                labels: texts("span.edgeLabel").filter(Boolean),
                arrows: box.querySelectorAll(".flowchart-link").length,
                dotted: box.querySelectorAll(".flowchart-link.edge-pattern-dotted").length,
                markup: box.querySelectorAll("foreignObject :not(div, span, p, br)").length,
            });
        }
        return found;
    """.replace("SOURCES", json.dumps(sources).replace("</", "<\\/"))
    body = f'<!doctype html><meta charset="utf-8"><body><script src="{MERMAID.as_uri()}"></script>'
    return evaluate(folder, body, script, *flags)
