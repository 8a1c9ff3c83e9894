"""The console in headless Chromium. It is one file, so that its tests share a process and a service."""

import json
import re
import time

from playwright.sync_api import expect

from seamline.schema.report import CandidateResult, Choice, Failure
from tests.console.site import IDLE_BACKEND, NAME, PROJECT
from tests.report.reports import measured
from tests.service import wait_until

FOR_PROGRAMS = re.compile(r"curl|Bearer|/v1/|pattern|\[key]|A-Za-z|{")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


def box(within, label):
    return within.get_by_label(label, exact=True)


def row(within, pattern):
    return within.get_by_role("row", name=re.compile(pattern))


def heading(page):
    return page.get_by_role("heading", level=1)


def report(page):
    return page.frame_locator("iframe")


def go(page, place):
    page.evaluate("place => { location.hash = place }", place)


def sign_in(page, key):
    box(page, "Key or token").fill(key)
    button(page, "Sign in").click()


def switch_to(page, key):
    page.get_by_role("link", name="Sign out").click()
    sign_in(page, key)


def choose(page, label, path):
    box(page, label).set_input_files(path)
    expect(page.locator(".drop", has_text=path.name)).to_contain_text(re.compile(r"\d (node|sample)"))


def fill(page, values):
    for label, value in values.items():
        box(page, label).fill(value)


def add_label(page, name, value):
    button(page, "Add a label").click()
    box(page, "Label name").last.fill(name)
    box(page, "Label value").last.fill(value)


def submitted(page, site, action="Compile"):
    button(page, action).click()
    page.wait_for_url(re.compile("#/jobs/job_"))
    return site.get(f"jobs/{page.url.rpartition('/')[2]}")


def says(within, words):
    """An alert with these words, and none that are meant for programs."""
    alert = within.get_by_role("alert").filter(has_text=words)
    expect(alert).to_be_visible()
    assert not FOR_PROGRAMS.search(alert.inner_text())


def fits_a_phone(page):
    page.set_viewport_size({"width": 375, "height": 700})
    return all(frame.evaluate("document.documentElement.scrollWidth <= innerWidth") for frame in page.frames)


# From a model to its report


def test_a_model_goes_from_upload_to_report_and_comparison_under_a_path_prefix(page, site):
    choose(page, "Model file", site.model())
    choose(page, "Samples", site.samples)
    fill(page, {"batch min": "1", "batch opt": "2", "batch max": "4"})
    page.get_by_label("More options").fill('{"min_partition_size": 1}')
    assert fits_a_phone(page)
    first = submitted(page, site)

    expect(heading(page)).to_have_text(f"{NAME} succeeded")
    expect(page.get_by_role("log")).to_contain_text("build")
    expect(page.get_by_text("network level; engines built, not executed")).to_be_visible()
    assert fits_a_phone(page)
    with page.expect_download() as download:
        button(page, "bundle.zip").click()
    assert download.value.path().read_bytes().startswith(b"PK")

    link(page, "Open the report").click()
    expect(report(page).get_by_text("engines built, but not executed")).to_be_visible()
    report(page).locator("summary.head").first.click()
    expect(report(page).get_by_text("from inputs").first).to_be_visible()
    assert fits_a_phone(page)

    page.get_by_role("link", name="Back to the job").click()
    link(page, "Run again…").click()
    box(page, "batch min").fill("2")
    page.get_by_label("More options").fill('{"min_partition_size": 1, "exclude_ops": ["Tanh"]}')
    second = submitted(page, site, "Plan only")
    expect(link(page, "Open the report")).to_be_visible()
    link(page, "Jobs").click()
    for job in (first, second):
        box(page, f"Compare {job['id']}").check()
    button(page, "Compare two").click()
    expect(row(page, "squash.*Tanh.*tensorrt-rtx.*excluded")).to_be_visible()
    expect(row(page, r"batch.*1\.\.4.*2\.\.4.*breaks")).to_be_visible()


def test_latencies_candidates_and_limitations_are_on_the_job_in_its_report_and_in_a_comparison(page, site):
    before, after = site.run(), site.run()
    verification = site.store.jobs.report(PROJECT, after["id"]).verification
    limited = verification.model_copy(update={"limitations": (f"{NAME} was not compared.",)})
    served = {"options": {}, "seconds": 1, "verification": "passed", "engines": 1, "engine_bytes": 9000}
    candidates = (
        CandidateResult(name="fp32", error=0, latency_ms=4, **served),
        CandidateResult(name="fp16", error=1e-3, latency_ms=2.5, **served),
        CandidateResult(
            name=NAME, options={}, seconds=1, failure=Failure(code="crashed", detail="It crashed.")
        ),
    )
    choice = Choice(candidate=1, measured=True, detail="fp16 is the fastest.")
    site.amend_report(before, measurement=measured(4.0))
    site.amend_report(
        after, measurement=measured(2.5), verification=limited, candidates=candidates, choice=choice
    )

    for place, within in ((f"/jobs/{after['id']}", page), (f"/jobs/{after['id']}/report", report(page))):
        go(page, place)
        expect(within.locator(".facts")).to_contain_text(re.compile(r"Latency.*2\.5 ms"))
        for sentence in (limited.detail, *limited.limitations, choice.detail):
            expect(within.get_by_text(sentence).first).to_be_visible()
        expect(within.locator(".plot circle")).to_have_count(2)
        expect(row(within, r"fp16.*chosen.*2\.5 ms")).to_be_visible()
        expect(row(within, "onerror.*It crashed.*failed")).to_be_visible()
        assert fits_a_phone(page)
    go(page, f"/compare/{before['id']}/{after['id']}")
    expect(row(page, "Latency, p50 4 ms 2.5 ms")).to_be_visible()
    # Later jobs would reuse these results.
    for job in (before, after):
        site.http.delete(f"/v1/jobs/{job['id']}").raise_for_status()


# Releases


def agree(page, opener, verb):
    button(page, opener).click()
    button(page.get_by_role("dialog"), verb).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def release(site, name):
    request = {"name": name, "job_id": site.run()["id"]}
    return site.http.post("/v1/releases", json=request).raise_for_status().json()


def promote(site, name, version):
    site.http.put(f"/v1/releases/{name}/aliases/production", json={"version": version}).raise_for_status()


def test_the_whole_loop_from_a_compile_to_a_rollback_and_a_download_by_alias(page, site):
    go(page, f"/again/{site.run()['id']}")
    add_label(page, "commit", "4f2a")
    first = submitted(page, site)
    button(page, "Release").click()
    page.get_by_label("Name, like").fill("search encoder")
    page.keyboard.press("Enter")
    says(page, "cannot name a release")
    page.get_by_label("Name, like").fill("encoder")
    page.keyboard.press("Enter")
    agree(page, "Promote version 1", "Promote")
    expect(heading(page)).to_have_text("encoder@1 production")

    go(page, "/releases/encoder/production")
    link(page, "Compile against it…").click()
    expect(box(page, "Baseline")).to_have_value("encoder@production")
    choose(page, "Model file", site.model("zeroed.onnx", 0))
    submitted(page, site)
    expect(row(page, "no_regression_against failed.*'y' is unlike the baseline's")).to_be_visible()
    expect(button(page, "Release")).to_have_count(0)

    link(page, "Run again…").click()
    choose(page, "Model file", site.model("retrained.onnx", 1.01))
    page.get_by_text("Thresholds").click()
    page.get_by_label("Min cosine").fill("0.99")
    second = submitted(page, site)
    assert second["options"]["gates"]["regression"]["accuracy"] == {"min_cosine": 0.99}
    assert (second["baseline_release"], second["labels"]) == ("encoder@1", {})
    expect(row(page, "no_regression_against passed")).to_be_visible()
    agree(page, "Release", "Release")
    agree(page, "Promote version 2", "Promote")
    expect(heading(page)).to_have_text("encoder@2 production")

    link(page, "Releases").click()
    expect(row(page, "encoder production → 2 2")).to_be_visible()
    link(page, "encoder").click()
    expect(
        row(
            page,
            r"version 2 production.*retrained.onnx fp32 .*KiB .*% cosine [.0-9]+ cosine .* to its baseline",
        )
    ).to_be_visible()
    for title in ("Bundle size", "Work accelerated", "Cosine to the uploaded model"):
        expect(
            page.get_by_role("img", name=re.compile(f"{title}, version 1: .*, version 2: "))
        ).to_be_visible()
    assert fits_a_phone(page)
    agree(page, "Roll back production", "Roll back")
    expect(row(page, "production.* version 1 .*rolled back")).to_be_visible()

    link(page, "production").click()
    expect(heading(page)).to_have_text("encoder@1 production")
    assert fits_a_phone(page)
    for name, control, path in (
        ("bundle.zip", button, f"jobs/{first['id']}/artifacts/bundle.zip"),
        ("provenance.json", link, "releases/encoder/1/provenance"),
    ):
        with page.expect_download() as download:
            control(page, name).click()
        assert download.value.path().read_bytes() == site.http.get(f"/v1/{path}").content
    for fact in (first["id"], first["model_id"], "commit=4f2a"):
        expect(page.get_by_text(fact)).to_be_visible()
    link(page, "Open the report").click()
    expect(report(page).get_by_text(first["id"])).to_be_visible()


def test_a_promotion_that_lost_a_race_changes_nothing_and_a_repeated_rollback_goes_back_once(page, site):
    for _ in range(3):
        release(site, "raced")
    promote(site, "raced", 1)
    go(page, "/releases/raced")
    button(page, "Promote version 3").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(
        "production moves from version 1 to version 3.Version 3 was not gated against"
    )
    promote(site, "raced", 2)
    button(dialog, "Promote").click()
    says(dialog, re.compile("Someone else was first.*points to version 2"))
    assert site.get("releases/raced/production")["version"] == 2
    button(dialog, "Close").click()
    agree(page, "Promote version 3", "Promote")

    link(page, "History of production").click()
    button(page, "Roll back production").click()
    site.proxy.answer_to_lose = "/rollback"
    button(dialog, "Roll back").click()
    says(dialog, "Try again")
    button(dialog, "Roll back").click()
    expect(dialog).to_have_count(0)
    expect(page.locator("tbody tr")).to_contain_text(
        ["4rolled backversion 3version 2", "3promoted", "2promoted", "1promoted"]
    )
    assert site.get("releases/raced/production")["version"] == 2


def test_an_admin_deletes_an_alias_and_then_its_version_and_others_are_told_why_they_cannot(page, site):
    release(site, "retired")
    promote(site, "retired", 1)
    go(page, "/releases/retired/aliases/production")
    switch_to(page, site.make_key("submit"))
    expect(page.get_by_text('You cannot delete it: that needs the role "admin"')).to_be_visible()
    switch_to(page, site.key)
    agree(page, "Delete", "Delete")
    expect(page.get_by_text("It is deleted.")).to_be_visible()
    link(page, "version 1").first.click()
    expect(heading(page)).to_have_text("retired@1")
    agree(page, "Delete", "Delete")
    expect(heading(page)).to_have_text("Releases")
    assert site.http.get("/v1/releases/retired/1").status_code == 404


# What was typed survives


def test_the_form_survives_a_refused_file_another_page_a_reload_and_a_revoked_key(page, site):
    typed = {"batch min": "2", "batch max": "3", "Targets, like sm89": "sm86"}
    switch_to(page, key := site.make_key("submit"))
    choose(page, "Model file", site.model())
    choose(page, "Samples", site.samples)
    fill(page, typed)

    def is_whole():
        for label, value in typed.items():
            expect(box(page, label)).to_have_value(value)
        expect(page.locator(".drop")).to_contain_text([NAME, "samples.npz"])

    box(page, "Model file").set_input_files(
        {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Notes."}
    )
    says(page, "plain text")
    is_whole()
    link(page, "Workers").click()
    expect(heading(page)).to_have_text("Workers")
    page.go_back()
    is_whole()
    page.reload()
    is_whole()
    site.store.keys.revoke(key)
    sign_in(page, site.key)
    is_whole()

    button(page, "Start over").click()
    expect(box(page, "batch min")).to_have_count(0)


def test_run_again_keeps_all_of_a_job_for_a_new_file_and_can_drop_its_samples(page, site):
    regression = {
        "max_extra_engines": 0,
        "compare_outputs": True,
        "accuracy": {"min_cosine": 0.5, "outputs": {"y": {"min_snr_db": 3}}},
    }
    earlier = site.queue(
        dataset_id=site.dataset_id,
        calibration_dataset_id=site.dataset_id,
        priority=7,
        labels={"args": "lr=0.1,bs=32", "note": " two\nlines "},
        gates={"max_engines": 3, "no_regression_against": site.run()["id"], "regression": regression},
        shapes={"x": {"min": [1, 8], "opt": [2, 8], "max": [4, 8]}},
        precision="fp16",
        exports=["lean"],
        seed=2**63 - 1,
    )
    go(page, f"/again/{earlier['id']}")
    expect(box(page, "x max")).to_have_value("[4, 8]")
    choose(page, "Model file", site.model("retrained.onnx", 1.01))
    button(page, "Remove samples").click()
    again = submitted(page, site)

    assert (again["model_name"], again["dataset_id"]) == ("retrained.onnx", None)
    for key in ("priority", "labels", "calibration_dataset_id"):
        assert again[key] == earlier[key]
    assert {key: value for key, value in again["options"].items() if value} == {
        "kind": "compile",
        **earlier["options"],
    }


def test_back_returns_to_the_filters_and_ticks_of_the_jobs(page, site):
    job = site.run(labels={"team": "a&b=c"})
    site.queue(labels={"team": "a&b=c"})
    link(page, "Jobs").click()
    box(page, "State").select_option("succeeded")
    box(page, "Label").fill("team=a&b=c")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    box(page, f"Compare {job['id']}").check()
    link(page, NAME).click()
    expect(heading(page)).to_contain_text(NAME)
    page.go_back()
    expect(box(page, "State")).to_have_value("succeeded")
    expect(box(page, "Label")).to_have_value("team=a&b=c")
    expect(page.get_by_role("checkbox")).to_be_checked()


def test_a_max_alone_does_not_fix_a_dimension(page, site):
    choose(page, "Model file", site.model())
    page.get_by_label("Backend").select_option(IDLE_BACKEND)
    box(page, "batch max").fill("4")
    button(page, "Compile").click()
    says(page, 'Give "batch" both a min and a max')
    box(page, "batch min").fill("4")
    assert submitted(page, site)["options"]["dims"] == {"batch": {"min": 4, "opt": 4, "max": 4}}


def test_submitting_again_after_a_lost_answer_makes_no_second_job(page, site):
    earlier = site.queue(labels={"answer": "lost"})
    go(page, f"/again/{earlier['id']}")
    site.proxy.answer_to_lose = "/v1/jobs"
    button(page, "Compile").click()
    says(page, "Try again")
    page.reload()
    retried = submitted(page, site)
    assert [job["id"] for job in site.get("jobs", label="answer=lost")["items"]] == [
        retried["id"],
        earlier["id"],
    ]

    go(page, f"/again/{earlier['id']}")
    assert submitted(page, site)["id"] != retried["id"]


# Pages stay true


def test_jobs_shows_new_and_changed_jobs_until_its_key_is_revoked(page, site):
    switch_to(page, key := site.make_key("read"))
    go(page, "/jobs?label=batch%3Dlate")
    expect(page.get_by_text("No job matches")).to_be_visible()
    job = site.queue(labels={"batch": "late"})
    expect(row(page, "queued")).to_be_visible()
    link(page, NAME).focus()
    site.http.post(f"/v1/jobs/{job['id']}/cancel")
    expect(row(page, "cancelled")).to_be_visible()
    expect(link(page, NAME)).to_be_focused()

    site.store.keys.revoke(key)
    says(page, "The key is revoked")
    expect(heading(page)).to_have_text("Sign in")
    expect(page.get_by_role("table")).to_have_count(0)


def test_jobs_shows_older_ones_and_keeps_them_as_new_ones_come(page, site):
    ids = [site.queue(labels={"many": "yes"})["id"] for _ in range(2)]
    go(page, "/jobs?label=many%3Dyes&rows=1")
    button(page, "Show older jobs").click()
    expect(box(page, f"Compare {ids[0]}")).to_be_visible()
    site.queue(labels={"many": "yes"})
    expect(page.locator("tbody tr")).to_have_count(3)


# Signing in and out


def test_a_token_of_an_oidc_issuer_signs_in_and_a_bad_one_is_told_why(page, site):
    switch_to(page, site.issuer.token(groups=["sales"]))
    says(page, "match no grant")
    sign_in(page, site.issuer.token(exp=time.time() - 3600))
    says(page, "expired")
    sign_in(page, site.issuer.token())
    expect(link(page, f"Sign out of {PROJECT}")).to_be_visible()
    go(page, f"/again/{site.queue()['id']}")
    assert submitted(page, site)["submitted_by"] == f"oidc:{site.issuer.issuer}#ada"


def test_a_key_sees_only_its_project_and_is_told_what_its_role_forbids(page, site):
    go(page, f"/jobs/{site.queue()['id']}")
    switch_to(page, "wrong")
    says(page, "neither a key nor a token")
    sign_in(page, site.make_key("admin", "theirs"))
    says(page, "There is no job")
    switch_to(page, site.make_key("read"))
    expect(
        page.get_by_text('You cannot cancel it: that needs the role "submit", and yours is "read".')
    ).to_be_visible()
    expect(button(page, "Cancel")).to_have_count(0)
    link(page, "New job").click()
    expect(page.get_by_text("You cannot submit jobs")).to_be_visible()


def test_after_signing_out_neither_forward_nor_the_tabs_storage_has_anything(page, site):
    choose(page, "Model file", site.model())
    go(page, f"/jobs/{site.run()['id']}")
    with page.expect_download():
        button(page, "report.json").click()
    link(page, "Open the report").click()
    link(report(page), "Verification").click()
    with page.expect_response("**/v1/links/*") as framed:
        page.reload()
    assert framed.value.ok
    expect(report(page).get_by_role("heading", level=1)).to_be_attached()
    page.evaluate("history.go(-2)")
    expect(link(page, "Open the report")).to_be_visible()
    page.get_by_role("link", name="Sign out").click()
    with page.expect_response("**/v1/me"):
        page.go_forward()
    assert page.url.endswith("/report")
    expect(heading(page)).to_have_text("Sign in")
    assert len(page.frames) == 1
    assert page.evaluate("sessionStorage.length") == 0


def test_one_can_sign_out_while_the_server_is_down(page, site):
    site.proxy.is_down = True
    link(page, "Jobs").click()
    expect(page.get_by_text("Trying again")).to_be_visible()
    page.get_by_role("link", name="Sign out").click()
    expect(heading(page)).to_have_text("Sign in")
    assert page.evaluate("sessionStorage.length") == 0


def test_an_expired_link_is_a_page_that_leads_to_its_job(page, site):
    job = site.run()
    signed = site.http.post(f"/v1/jobs/{job['id']}/artifacts/report.html/link?seconds=1").json()["path"]
    wait_until(lambda: site.http.get(signed).status_code == 403, "the link to expire")
    assert site.http.get(signed).json()["code"] == "forbidden"
    assert page.goto(site.url + signed[1:]).status == 403
    expect(page.get_by_text("The link has expired")).to_be_visible()
    link(page, "Go to its job").click()
    expect(page.get_by_text(job["id"])).to_be_visible()

    page.goto(f"{site.url}{signed[1:]}x")
    expect(page.get_by_text("incomplete or was altered")).to_be_visible()
    expect(link(page, "Go to the jobs")).to_be_visible()


# Messages are for people


def test_the_form_and_the_filters_complain_in_plain_words(page, site):
    box(page, "Model file").set_input_files({"name": "cut.onnx", "mimeType": "text/plain", "buffer": b""})
    says(page, "cut.onnx is empty")
    choose(page, "Model file", site.model())
    button(page, "Compile").click()
    says(page, 'needs a range for "batch"')
    fill(page, {"batch min": "9", "batch max": "4"})
    button(page, "Compile").click()
    says(page, "min 9 is above max 4")
    box(page, "batch min").fill("1")
    add_label(page, "my label", "x")
    button(page, "Compile").click()
    says(page, "my label: a name has up to 63 letters")
    go(page, "/jobs?label=commit")
    says(page, "like commit=4f2a")


def test_a_range_that_the_form_lacks_gets_a_row_instead_of_advice_to_send_json(page, site):
    example = {"values": {"size": {"min": [1, 1], "max": [256, 256]}}}
    job = site.queue()
    failed = job | {
        "state": "failed",
        "error": {"detail": f"Send {json.dumps(example)}.", "example": example},
    }
    page.route(f"**/v1/jobs/{job['id']}", lambda route: route.fulfill(json=failed))
    go(page, f"/jobs/{job['id']}")
    says(page, 'the values of "size"')
    link(page, "Run again…").click()
    expect(box(page, "size max")).to_have_attribute("placeholder", "[256, 256]")
    fill(page, {"size min": "1, 2", "size max": "[30, 40]"})
    with page.expect_request("**/v1/jobs") as sent:
        button(page, "Compile").click()
    assert sent.value.post_data_json["values"] == {"size": {"min": [1, 2], "max": [30, 40]}}


def test_nodes_of_one_operator_each_have_their_own_reason_in_the_report(page, site):
    job = site.run()
    fallbacks = site.get(f"jobs/{job['id']}/report")["fallbacks"]
    details = {each["node"]: each["detail"] for each in fallbacks if each["op_type"] == "NonZero"}
    assert len(set(details.values())) == 2
    go(page, f"/jobs/{job['id']}/report")
    for node, detail in details.items():
        expect(row(report(page), f"^NonZero {node} ")).to_contain_text(detail)


# A restart. It comes last, since the new worker is cold.


def test_workers_and_a_jobs_log_go_on_after_a_restart_and_no_dead_worker_is_busy(page, site):
    job = site.queue()
    (dead,) = site.get("workers")
    other = page.context.browser.new_page()
    other.goto(f"{site.service.url}/#/jobs/{job['id']}")
    sign_in(other, site.key)
    expect(other.get_by_role("status")).to_contain_text("Waiting for")
    page.route("**/v1/workers", lambda route: route.fulfill(json=[dead | {"running": 1}]))
    link(page, "Workers").click()
    expect(row(page, f"{dead['id']} busy")).to_be_visible()

    site.service.kill()
    page.unroute_all()
    expect(row(page, f"{dead['id']} unknown")).to_be_visible()
    expect(page.get_by_text("This page may be out of date")).to_be_visible()
    site.service.start()
    site.store.workers.expire(dead["id"])
    expect(row(page, "idle.*tensorrt-rtx").filter(has_not_text=dead["id"])).to_be_visible()
    expect(row(page, dead["id"])).to_have_count(0)
    expect(page.get_by_text("This page may be out of date")).to_have_count(0)

    button(other, "Cancel").click()
    expect(heading(other)).to_have_text(f"{NAME} cancelled")
    expect(other.get_by_role("log").get_by_text("Waiting for")).to_have_count(1)
    other.close()
