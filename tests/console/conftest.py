"""One browser and one service, behind a proxy with a path prefix, for all of the console's tests."""

import contextlib
import os
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.test_oidc import GRANTS, Provider
from tests.console.proxy import Proxy
from tests.console.site import Site
from tests.service import TIMEOUT, running_service

# The first draws no window around the page, and costs far less.
BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, BROWSERS)), None)
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-site-isolation-trials",
    "--in-process-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Loading the console anew would cost more than most tests do.
BEGIN = """async (key) => {
    const { forgetAll, keep } = await import("./console/session.js");
    forgetAll();
    keep("key", key);
    document.querySelector("main").replaceChildren();
    history.pushState(null, "", "#/");
    dispatchEvent(new HashChangeEvent("hashchange"));
}"""


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def tab():
    if not CHROMIUM and os.environ.get("CI") != "true":
        pytest.skip("needs Chromium")
    assert CHROMIUM, "CI must have Chromium on its PATH."
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)
        page = browser.new_page(reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT * 1000)
        yield page


@pytest.fixture(scope="module")
def site(tab, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    with serving(Provider()) as issuer:
        providers = [{"issuer": issuer.issuer, "audience": "seamline", "grants": GRANTS}]
        with (
            running_service(folder, oidc_providers=providers, worker_backends="tensorrt-rtx") as service,
            service.open_store() as store,
            serving(Proxy(service.http)) as proxy,
            contextlib.closing(Site(service, store, proxy, issuer, folder)) as site,
        ):
            yield site


@pytest.fixture
def page(tab, site):
    """The console's first page, signed in as an admin. It may raise no error and call no other address."""
    faults = []
    listeners = {
        "console": lambda message: (
            message.type == "error"
            and not message.text.startswith("Failed to load resource")
            and faults.append(message.text)
        ),
        "pageerror": lambda error: faults.append(str(error)),
        "request": lambda request: (
            request.url.startswith((site.url, site.service.url)) or faults.append(request.url)
        ),
    }
    site.proxy.is_down = False
    tab.set_viewport_size({"width": 800, "height": 600})
    for name, listener in listeners.items():
        tab.on(name, listener)
    if tab.url.partition("#")[0] != site.url:
        tab.goto(site.url)
        expect(tab.get_by_role("heading", level=1)).to_be_visible()
    tab.evaluate(BEGIN, site.key)
    expect(tab.get_by_role("heading", level=1)).to_have_text("Compile a model")
    yield tab
    for name, listener in listeners.items():
        tab.remove_listener(name, listener)
    tab.unroute_all(behavior="ignoreErrors")
    assert faults == []
