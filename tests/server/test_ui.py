"""The web page, driven in headless Chromium against a server that needs an API key."""

import json
import re
import shutil
import tarfile
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from burnish.config.methods import METHODS, MethodConfig
from burnish.config.serialization import parse_yaml
from burnish.server.jobs import Submission
from burnish.server.ui import routes
from tests.helpers import episodes, job_servers, tiny
from tests.helpers.training import write_rows

pytestmark = pytest.mark.slow

KEY, OTHER_KEY = "a-key-for-the-page", "a-key-for-someone-else"
HTML = '<img src=x onerror="window.ran=1"><b id=bold>b</b></pre><script>window.ran=1</script>'
PATIENCE = 1000 * job_servers.PATIENCE
WIDE, NARROW = 1280, 390


def marked_up_model(folder):
    """Each of its tokens but the special ones is a piece of HTML."""
    tiny.save_model(folder)
    stored = json.loads((folder / "tokenizer.json").read_text())
    tagged = {"type": "Replace", "pattern": {"Regex": "^.$"}, "content": HTML}
    stored["decoder"] = {"type": "Sequence", "decoders": [tagged, stored["decoder"]]}
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return str(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    model = marked_up_model(folder / "model")
    keys = {"team": KEY, "other": OTHER_KEY}
    with job_servers.local(folder, model, listen=True, train=True, keys=keys, nice=0) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with episodes.chromium(PATIENCE) as browser:
        yield browser


@contextmanager
def signed_in(browser, server, key, width=WIDE):
    """It must throw nothing, break no policy, ask no other site and run no markup."""
    faults, viewport = [], {"width": width, "height": 844}
    with browser.new_context(base_url=server.url, viewport=viewport) as context:
        context.set_default_timeout(PATIENCE)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
        page.goto("/")
        sign_in(page, key)
        expect(page.get_by_role("button", name="Forget key")).to_be_visible()
        yield page
        assert_no_markup_ran(page)
    assert not faults


@pytest.fixture
def page(browser, server):
    with signed_in(browser, server, KEY) as page:
        yield page


@pytest.fixture(scope="module")
def finished(server):
    server.upload("default/marked", [{"prompt": f"{HTML} {n}"} for n in range(4)])
    recipe = job_servers.GRPO | {
        "data": {"train": "default/marked", "eval": "default/prompts/train.jsonl"}
    }
    return server.finished(recipe, name=HTML)["id"]


def sign_in(page, key):
    page.get_by_role("dialog").get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def assert_no_markup_ran(page):
    assert page.evaluate("() => [window.ran, document.querySelector('#bold')]") == [None, None]
    expect(page.locator("main").locator("img, script")).to_have_count(0)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def field(page, label):
    """A label's text also holds its hint and its options, which may mention other fields."""
    return page.get_by_label(re.compile(f"^{label}"))


def shown_job(page):
    page.wait_for_url(re.compile("#/jobs/job-"))
    return page.url.rpartition("/")[2]


def expect_status(page, status):
    expect(page.locator(".title .badge")).to_have_text(status)


def test_a_job_is_submitted_from_the_form_followed_cancelled_and_deleted(page, server):
    page.get_by_role("link", name="New job").click()
    page.get_by_label("Name", exact=True).fill(HTML)
    rows = job_servers.jsonl(job_servers.ROWS["default/chats"])
    file = {"name": "my rows (1).jsonl", "mimeType": "text/plain", "buffer": rows}
    upload(page, file)
    expect(page.get_by_role("combobox", name="Reward")).to_be_hidden()
    for label, value in {"Steps": "1000000", "Batch size": "2", "Learning rate": "1e-3"}.items():
        field(page, label).fill(value)
    page.keyboard.press("Enter")

    job = server.job(shown_job(page))
    assert (job["name"], job["owner"]) == (HTML, "team")
    assert job["recipe"] == {
        "model": {"name": "tiny", "lora": {}},
        "method": {"name": "sft"},
        "data": {"train": "default/my-rows-1/my-rows-1.jsonl", "eval_ratio": 0.1},
        "train": {"steps": 10**6, "batch_size": 2},
        "optimizer": {"lr": 1e-3},
    }
    expect(page.get_by_role("heading", level=1)).to_have_text(HTML)
    curve = page.get_by_role("img", name="loss by step").locator("polyline.train")
    expect(curve).not_to_have_attribute("points", curve.get_attribute("points"))
    expect(page.locator(".log")).to_contain_text("Attempt 1 started")

    press(page, "Cancel")
    press(page, "Keep it")
    assert server.job(job["id"])["status"] == "running"
    press(page, "Cancel")
    press(page, "Cancel the job")
    expect_status(page, "cancelled")
    expect(page.locator(".log")).to_have_text(server.log(job["id"]))
    assert_no_markup_ran(page)
    press(page, "Delete")
    press(page, "Delete the job")
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")
    assert server.client.get(f"/api/v1/jobs/{job['id']}").status_code == 404


def test_an_upload_whose_only_file_is_named_for_training_can_be_held_out(page, server):
    server.upload("default/held", job_servers.held_out(2), "train.jsonl")
    page.goto("/#/new")
    field(page, "Training data").select_option("default/chats")
    field(page, "Held-out data").select_option("default/held")
    field(page, "Steps").fill("1")
    press(page, "Submit")
    assert server.wait(shown_job(page))["latest"]["eval_rows"] == 2


def test_a_new_method_appears_with_the_fields_for_its_rows(page, monkeypatch):
    for name, rows in (("thumbs", "labeled"), ("online", "prompts")):
        method = type(name, (MethodConfig,), {"__module__": __name__})
        method.title, method.row_kind = name.title(), rows
        monkeypatch.setitem(METHODS, name, method)
    page.goto("/#/new")
    for label, fields in (("online: Online", 1), ("thumbs: Thumbs", 0)):
        page.get_by_label("Method").select_option(label=label)
        expect(page.locator("[name=reward]:visible")).to_have_count(fields)
        expect(page.get_by_label("Teacher")).to_be_hidden()


def test_the_editor_follows_the_form_and_shows_errors_and_warnings(page, server):
    page.goto("/#/new")
    methods = page.get_by_label("Method").locator("option")
    expect(methods).to_have_text([re.compile(f"^{name}:") for name in METHODS])
    field(page, "Training data").select_option("default/chats")
    field(page, "Steps").fill("1")
    editor = page.get_by_label("Recipe, in YAML")
    expect(editor).to_have_value(re.compile("train: default/chats/.*\ntrain:\n  steps: 1\n"))
    text = editor.input_value()
    for wrong, error in [("a: [", "not valid YAML"), (f"{text}'{HTML}': 1", "<img src=x")]:
        editor.fill(wrong)
        press(page, "Submit")
        expect(page.locator(".submit .error")).to_contain_text(error)
    server.upload(
        "default/long",
        [*job_servers.ROWS["default/chats"], {"prompt": "a" * 999, "completion": "b"}],
    )
    editor.fill(text.replace("default/chats", "default/long"))
    press(page, "Submit")
    warnings = server.wait(shown_job(page))["warnings"]
    assert warnings
    expect(page.locator("main .warning")).to_have_text(warnings)


def test_curves_and_samples_are_the_runs_and_html_stays_text(page, server, finished):
    page.get_by_role("link", name=HTML).click()
    metrics = server.client.get(f"/api/v1/jobs/{finished}/metrics").json()["metrics"]
    chart = page.get_by_role("img", name="grad_norm by step")
    chart.press("ArrowLeft")
    step, value = page.locator("figure", has=chart).locator(".readout span").all_inner_texts()
    assert (step, float(value)) == ("step 2", pytest.approx(metrics[1]["grad_norm"], rel=1e-3))
    expect(page.get_by_role("img", name="reward by step").locator("circle")).to_have_count(2)
    page.get_by_label("All metrics").check()
    expect(page.get_by_role("img", name="seconds by step")).to_be_visible()

    samples = server.client.get(f"/api/v1/jobs/{finished}/samples").json()["samples"]
    responses = [sample["response"] for sample in samples]
    assert all(HTML in response for response in responses[-2:])
    latest = sorted(samples, key=lambda sample: -sample["step"])[:8]
    expect(page.locator(".response .text")).to_have_text([sample["response"] for sample in latest])
    expect(page.locator(".prompt").first).to_contain_text(HTML)
    page.get_by_label("Sort by").select_option("earliest")
    for button, start in [("Next", 8), ("Previous", 0)]:
        page.get_by_role("button", name=button).first.click()
        expect(page.locator(".response .text")).to_have_text(responses[start : start + 8])
    assert page.title() == f"{HTML} · Burnish"


def test_a_running_jobs_episodes_are_filtered_and_stay_still_while_they_are_read(page, server):
    job = server.finished()
    run, records = (
        server.service.folder(server.service.get(job["id"])).run,
        episodes.agent_records(3),
    )
    episodes.fail(records[1], f"raised {HTML} in {server.service.settings.dir}/agent.py")
    write_rows(run.samples.path, episodes.as_written(records[:16]))
    write_rows(run.showcase.path, [{"prompt": "why", "answer": HTML}])
    write_rows(
        run.metrics.path, [{"step": 1, "reward_sql": 1, "tool_errors": 0, HTML: 2, "seconds": 1}]
    )
    page.route(f"**/api/v1/jobs/{job['id']}", lambda r: r.fulfill(json=job | {"status": "running"}))
    page.goto(f"/#/jobs/{job['id']}")
    expect(page.locator("figcaption b")).to_have_text(["reward_sql", "tool_errors", HTML])
    expect(page.get_by_label("Replies of the finished model")).to_contain_text(HTML)
    section = page.get_by_label("Episodes", exact=True)
    section.get_by_text("System prompt").first.click()
    run.samples.append(episodes.as_written(records[16:]))
    newer = section.get_by_role("button", name="Show 8 newer episodes")
    expect(newer).to_be_visible()
    expect(section.get_by_text(episodes.SYSTEM["content"])).to_be_visible()
    newer.click()
    expect(section.locator("article").first).to_contain_text("Step 3, group 0")
    section.get_by_label("Outcome").select_option(label="failed (1)")
    expect(section.locator(".failure")).to_have_text(f"raised {HTML} in agent.py")


def test_a_copy_of_a_job_has_its_recipe(page, server, finished):
    page.goto(f"/#/jobs/{finished}")
    page.get_by_role("link", name="Copy to a new job").click()
    text = page.get_by_label("Recipe, in YAML").input_value()
    assert parse_yaml(text, "the editor") == server.job(finished)["recipe"]


def test_the_model_downloads_without_the_key_in_its_address(page, server, finished):
    page.goto(f"/#/jobs/{finished}")
    with page.expect_download() as started:
        press(page, "Download")
    download, folder = started.value, server.service.model_folder(server.service.get(finished))
    with tarfile.open(download.path()) as archive:
        weights = archive.extractfile("model.safetensors").read()
    assert weights == (folder / "model.safetensors").read_bytes()
    assert download.suggested_filename == f"{finished}.tar" and KEY not in download.url
    assert httpx.get(download.url).status_code == 404


def test_chat_streams_and_keeps_its_history(page, server, finished):
    page.goto(f"/#/jobs/{finished}")
    page.get_by_role("link", name="Chat with it").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Longest reply").fill("3")
    box = page.get_by_role("textbox", name="Message")
    for count, text in enumerate((HTML, "more"), start=1):
        box.fill(text)
        with page.expect_request("**/chat/completions") as sent:
            box.press("Enter")
        expect(page.get_by_text("3 tokens, cut off")).to_have_count(count)
    asked = sent.value.post_data_json
    first, second = page.locator(".answer").all_text_contents()
    assert [message["content"] for message in asked["messages"]] == [HTML, first, "more"]
    whole = asked | {"stream": False, "stream_options": None}
    (choice,) = server.client.post("/v1/chat/completions", json=whole).json()["choices"]
    assert asked["model"] == finished and HTML in second == choice["message"]["content"]

    assert page.locator(".answer").last.evaluate("answer => answer.childNodes.length") > 1

    box.fill("a" * 600)
    press(page, "Send")
    expect(page.locator("main .error")).to_contain_text("context of 512 tokens")
    expect(box).to_have_value("a" * 600)
    expect(page.locator(".message")).to_have_count(4)

    page.route("**/chat/completions", lambda unanswered: None)
    press(page, "Send")
    with page.expect_event("requestfailed"):
        press(page, "Stop")
    expect(page.locator(".message").last).to_have_text("stopped")


def test_jobs_are_paged_and_filtered(page, server, finished):
    store, model = server.service.store, server.service.get(finished)
    for number in range(21):
        job = replace(model, id=f"job-{number:04}", name=f"lost {number}", status="failed")
        store.add(job, Submission(job.recipe))
    page.get_by_role("link", name="failed").click()
    names = page.locator("tbody a.name")
    expect(names).to_have_text([f"lost {number}" for number in range(20, 0, -1)])
    page.get_by_role("link", name="Older").click()
    expect(names).to_have_text(["lost 0"])
    expect(page.get_by_label("Pages")).to_contain_text("21 jobs, page 2 of 2")
    for number in range(21):
        server.client.delete(f"/api/v1/jobs/job-{number:04}").raise_for_status()
    expect(page.get_by_text("No job is failed.")).to_be_visible()


def test_the_page_outlasts_an_outage_and_asks_again_for_a_wrong_key(page):
    page.route("**/api/v1/jobs?*", lambda route: route.abort())
    expect(page.get_by_text("cannot be reached")).to_be_visible()
    page.unroute_all()
    expect(page.get_by_text("cannot be reached")).to_be_hidden()
    press(page, "Forget key")
    sign_in(page, "not-the-right-key")
    expect(page.get_by_text("That key was not accepted.")).to_be_visible()
    sign_in(page, KEY)
    page.goto("/#/jobs/job-unknown")
    expect(page.locator("main .error")).to_contain_text("job-unknown")


def test_a_page_of_another_origin_cannot_submit_a_job(browser, tmp_path, model_folder):
    """This server has no keys, so only its check of the Origin stands in the way."""
    send = """([url, body]) => fetch(url, {method: "POST", mode: "no-cors", body}).then(() => 0)"""
    (tmp_path / "index.html").write_text("<title>Another site</title>")
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        job_servers.local(tmp_path, model_folder(), listen=True) as server,
        ThreadingHTTPServer(("127.0.0.1", 0), files) as other,
        browser.new_context() as context,
    ):
        threading.Thread(target=other.serve_forever, daemon=True).start()
        context.set_default_timeout(PATIENCE)
        page, request = (
            context.new_page(),
            [f"{server.url}/api/v1/jobs", json.dumps({"recipe": job_servers.SFT})],
        )
        for site, jobs in [(f"http://127.0.0.1:{other.server_port}", 0), (server.url, 1)]:
            page.goto(site)
            page.evaluate(send, request)
            assert server.service.store.count({}) == jobs
        other.shutdown()


def test_only_the_files_are_public_and_they_have_a_strict_policy(server, finished, monkeypatch):
    with httpx.Client(base_url=server.url, timeout=job_servers.PATIENCE) as stranger:
        for path in ("/", "/page/main.js"):
            policy = stranger.get(path).raise_for_status().headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy
        assert stranger.get("/page/routes.py").status_code == 404
        assert stranger.post(f"/page/jobs/{finished}/ticket").status_code == 401
        refusal = stranger.post("/v1/chat/completions", json={})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, "invalid_api_key")
        url = server.client.post(f"/page/jobs/{finished}/ticket").json()["url"]
        monkeypatch.setattr(routes, "TICKET_SECONDS", -1)
        assert stranger.get(url).status_code == 404


def csv_file(name, word, count=4):
    rows = "".join(f"{word} {n},yes\r\n" for n in range(count))
    return {"name": name, "mimeType": "text/csv", "buffer": f"prompt,answer\r\n{rows}".encode()}


def upload(page, file, role="to train on"):
    before = page.get_by_text(f"Uploaded {file['name']}").count()
    page.get_by_label(role).set_input_files(file)
    expect(page.get_by_text(f"Uploaded {file['name']}")).to_have_count(before + 1)


def submitted(page, server):
    """The job's recipe. The job itself is cancelled, if it is not over yet."""
    press(page, "Submit")
    job = server.job(shown_job(page))
    server.client.post(f"/api/v1/jobs/{job['id']}/cancel")
    return job["recipe"]


def content_of(server, source):
    dataset, _, file = source.rpartition("/")
    return server.client.get(f"/v1/hf/datasets/{dataset}/resolve/main/{file}").content


def copy(page, job):
    page.goto(f"/#/new?from={job}")
    expect(page.get_by_label("Recipe, in YAML")).to_be_visible()


@pytest.fixture(scope="module")
def pairs_job(server):
    model = {"name": "tiny", "lora": {"rank": 2, "alpha": 6}}
    train = {"steps": 1, "batch_size": 4, "seed": 7}
    return server.finished(job_servers.DPO | {"model": model, "train": train})


def test_a_change_in_the_form_keeps_the_rest_of_a_copied_job(page, server, pairs_job):
    copy(page, pairs_job["id"])
    page.get_by_label("Learning rate").fill("5e-5")
    assert submitted(page, server) == pairs_job["recipe"] | {"optimizer": {"lr": 5e-5}}


def test_edits_in_both_views_add_up(page, server, pairs_job):
    copy(page, pairs_job["id"])
    editor = page.get_by_label("Recipe, in YAML")
    editor.fill(editor.input_value().replace("seed: 7", "seed: 8").replace("rank: 2", "rank: 4"))
    field(page, "Steps").fill("2")  # This comes before the text has been read.
    expect(page.get_by_label("LoRA rank")).to_have_value("4")
    recipe = submitted(page, server)
    assert recipe["train"] == {"steps": 2, "batch_size": 4, "seed": 8}
    assert recipe["model"]["lora"] == {"rank": 4, "alpha": 6}


@pytest.mark.parametrize("is_copy", [True, False])
def test_an_upload_after_a_copy_or_an_edit_of_the_text_is_trained_on(
    page, server, finished, is_copy
):
    page.goto(f"/#/new?from={finished}" if is_copy else "/#/new")
    editor = page.get_by_label("Recipe, in YAML")
    if not is_copy:
        editor.fill(json.dumps(job_servers.SFT))
    upload(page, file := csv_file("fresh.csv", f"new {is_copy}"))
    assert content_of(server, submitted(page, server)["data"]["train"]) == file["buffer"]


def test_training_and_held_out_uploads_keep_their_roles(page, server):
    page.goto("/#/new")
    upload(page, training := csv_file("shop.csv", "taught", 6))
    upload(page, csv_file("shop.csv", "unseen", 3), "file to hold out")
    field(page, "Steps").fill("1")
    press(page, "Submit")
    job = server.wait(shown_job(page))
    assert content_of(server, job["recipe"]["data"]["train"]) == training["buffer"]
    assert job["latest"]["eval_rows"] == 3


def test_two_people_who_upload_the_same_name_each_train_on_their_own_rows(page, server):
    other = page.context.new_page()
    other.goto("/#/new")
    sign_in(other, KEY)
    page.goto("/#/new")
    files = {page: csv_file("train.csv", "mine"), other: csv_file("train.csv", "theirs")}
    for tab in files:
        field(tab, "Steps").fill("1")
    for tab, file in files.items():
        upload(tab, file)
    for tab, file in files.items():
        assert content_of(server, submitted(tab, server)["data"]["train"]) == file["buffer"]


def test_a_copy_keeps_lists_long_seeds_and_text_that_looks_like_yaml(page, server):
    data = {
        "train": [{"path": "default/chats", "weight": 2}, {"path": "task:addition", "weight": 1}],
        "system_prompt": "no: #1\r\n\u2028'é' 😀",
    }
    recipe = job_servers.SFT | {"data": data, "train": {"steps": 1, "seed": 2**62 + 1}}
    copy(page, server.finished(recipe)["id"])
    page.get_by_label("Batch size").fill("2")
    editor = page.get_by_label("Recipe, in YAML")
    expect(editor).to_have_value(re.compile("batch_size: 2"))
    editor.fill(editor.input_value().replace("steps: 1", "steps: 2"))
    sent = submitted(page, server)
    assert (sent["data"], int(sent["train"]["seed"])) == (data, 2**62 + 1)


def test_a_copy_starts_from_the_same_model_after_its_name_has_moved_on(page, server):
    first = server.finished(output_model="moving")["id"]
    further = server.finished(job_servers.SFT | {"model": {"name": "moving"}})["id"]
    server.finished(output_model="moving")
    copy(page, further)
    press(page, "Submit")
    assert [*server.wait(shown_job(page))["bases"].values()] == [first]


def test_a_copy_says_when_its_data_has_changed(page, server, finished):
    server.upload("team/edited", job_servers.ROWS["default/chats"])
    job = server.finished(job_servers.SFT | {"data": {"train": "team/edited"}})["id"]
    server.upload("team/edited", job_servers.ROWS["default/chats"][:5])
    for copied, warnings in [(finished, []), (job, [re.compile("^team/edited no longer holds")])]:
        copy(page, copied)
        expect(page.locator("form > .warning")).to_have_text(warnings)


def test_a_copy_of_a_shared_job_never_takes_the_readers_data_of_the_same_name(page, server):
    other = {"authorization": f"Bearer {OTHER_KEY}"}
    rows = job_servers.jsonl(job_servers.ROWS["default/chats"][:4])
    dataset = "/api/v1/datasets/default/chats"
    server.client.put(f"{dataset}/files/train.jsonl", content=rows, headers=other)
    job = server.submit(headers=other)["id"]
    server.client.put(f"/api/v1/jobs/{job}/readers/team", headers=other).raise_for_status()
    page.goto(f"/#/jobs/{job}")
    expect_status(page, "completed")
    expect(page.get_by_role("button", name=re.compile("Delete|Share"))).to_have_count(0)
    page.get_by_role("link", name="Copy to a new job").click()
    press(page, "Submit")
    expect(page.locator(".submit .error")).to_contain_text("no dataset 'other.default/chats'")
    server.client.put(f"{dataset}/readers/team", headers=other).raise_for_status()
    assert submitted(page, server)["data"]["train"] == "other.default/chats"


@pytest.mark.parametrize("typed", ["0,001", "1e-"])
def test_a_mistyped_number_is_refused_by_its_name(page, typed):
    page.goto("/#/new")
    field(page, "Training data").select_option("default/chats")
    page.get_by_label("Learning rate").press_sequentially(typed)
    press(page, "Submit")
    expect(page.locator(".submit .error")).to_contain_text("optimizer.lr")


def test_no_dataset_is_chosen_for_the_user_and_no_job_overtakes_its_upload(page, server):
    page.goto("/#/new")
    expect(field(page, "Training data")).to_have_value("")
    field(page, "Training data").select_option("default/chats")
    held = []
    page.route("**/files/slow.csv", lambda route: held.append(route))
    with page.expect_request("**/files/slow.csv"):
        page.get_by_label("to train on").set_input_files(csv_file("slow.csv", "late"))
    field(page, "Steps").fill("1")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Submit")).to_be_disabled()
    held[0].continue_()
    recipe = submitted(page, server)
    assert (recipe["data"]["train"], recipe["train"]) == ("default/slow/slow.csv", {"steps": 1})


def test_a_job_is_shared_from_its_view(page, server, finished):
    page.goto(f"/#/jobs/{finished}")
    page.get_by_label("another API key").fill("other")
    press(page, "Share")
    revoke = page.get_by_role("button", name="Stop sharing with other")
    expect(revoke).to_be_visible()
    assert server.job(finished)["readers"] == ["other"]
    revoke.click()
    expect(revoke).to_be_hidden()
    assert server.job(finished)["readers"] == []


def preview(page):
    return page.get_by_label("Preview")


def metrics_of(server, job):
    return server.client.get(f"/api/v1/jobs/{job}/metrics").json()["metrics"]


def assert_shows(estimate, line, name):
    expect(estimate).to_have_count(1)
    value, low, high = map(float, re.findall(r"-?[\d.]+", estimate.inner_text()))
    expected = [line[name + end] for end in ("", "_low", "_high")]
    assert [value, low, high] == pytest.approx(expected, rel=1e-3)


def assert_fits(page):
    """Nothing may reach beyond the screen's edge, even inside a box that scrolls."""
    beyond = """() => [...document.querySelectorAll("header *, main *")]
        .filter((e) => e.checkVisibility() && e.getBoundingClientRect().right > innerWidth)
        .map((e) => e.outerHTML.slice(0, 80))"""
    assert page.evaluate(beyond) == []


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_two_users_at_once_each_get_a_score_from_one_csv_and_compare(browser, server, width):
    file, jobs = f"shop{width}.test.csv", {}
    with (
        signed_in(browser, server, KEY, width) as ada,
        signed_in(browser, server, OTHER_KEY, width) as bob,
    ):
        users = {ada: ("ada", 20, "1e-3"), bob: ("bob", 30, "1e-2")}
        for page, (word, rows, rate) in users.items():
            page.get_by_role("link", name="New job").click()
            upload(page, csv_file(file, word, rows))
            field(page, "Learning rate").fill(rate)
        for page, (word, rows, _) in users.items():
            counts = f"{rows * 9 // 10} rows to train on, {rows // 10} rows held out"
            expect(preview(page)).to_contain_text(counts)
            expect(preview(page).locator("pre").first).to_contain_text(HTML * len(word))
            assert_fits(page)
        for page in users:
            press(page, "Submit")
            jobs[page] = shown_job(page)
        for page in users:
            expect_status(page, "completed")
            expect(page.get_by_label("Held-out scores").locator(".estimate")).to_have_count(2)
            assert_fits(page)
        bob.get_by_label("another API key").fill("team")
        press(bob, "Share")
        for page in users:
            page.get_by_role("link", name="Jobs").click()
            expect(page.locator(f"tr[data-id={jobs[page]}] .estimate")).to_be_visible()
            assert_fits(page)
        expect(bob.locator(f"tr[data-id={jobs[ada]}]")).to_have_count(0)

        for job in jobs.values():
            ada.locator(f"tr[data-id={job}]").get_by_role("checkbox").check()
        ada.get_by_role("link", name="Compare 2 jobs").click()
        for job in jobs.values():
            score = ada.locator(f"tr[data-id={job}] td > div > .estimate")
            assert_shows(score, metrics_of(server, job)[-1], "eval_loss")
        expect(ada.get_by_text("held out different rows")).to_be_visible()
        expect(ada.get_by_role("img", name="loss by step").locator("circle")).to_have_count(4)
        assert_fits(ada)
        for page in users:
            page.get_by_role("link", name="Datasets").click()
            expect(page.locator("tr", has_text=f"shop{width}")).to_have_count(1)
            assert_fits(page)


def test_the_preview_marks_the_reply_and_makes_no_job(tmp_path, model_folder, browser):
    with (
        job_servers.local(tmp_path, model_folder(), listen=True, keys={"team": KEY}) as server,
        signed_in(browser, server, KEY) as page,
    ):
        page.goto("/#/new")
        columns = {"name": "de.csv", "buffer": b"frage,antwort\nwer?,ich\nwo?,hier\n"}
        upload(page, csv_file("", "") | columns)
        expect(preview(page).locator(".error")).to_contain_text("de.csv, line 2: its columns")
        expect(preview(page).locator(".error")).to_be_in_viewport()
        field(page, "Share to hold out").fill("0")
        field(page, "Column with the prompt").fill("frage")
        field(page, "Column with the answer").fill("antwort")
        expect(preview(page)).to_contain_text("Nothing is held out")
        rows = preview(page).locator("pre")
        assert {*rows.all_text_contents()} == {"<s>u:wer?\na:ich</s>", "<s>u:wo?\na:hier</s>"}
        assert {*rows.locator("mark").all_text_contents()} == {"ich</s>", "hier</s>"}
        assert not server.service.store.count({})
        assert not [*server.service.snapshots.folder.iterdir()]

        press(page, "Delete the upload")
        expect(field(page, "Training data")).to_have_value("")
        assert server.client.get("/api/v1/datasets/default/de").status_code == 404


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [("book.xlsx", b"PK\3\4", "its format cannot be read"), ("void.csv", b"", "it is empty")],
)
def test_a_file_that_cannot_hold_rows_is_not_uploaded(page, server, name, content, reason):
    page.goto("/#/new")
    file = {"name": name, "mimeType": "text/csv", "buffer": content}
    page.get_by_label("to train on").set_input_files(file)
    expect(page.locator("main .error")).to_contain_text(f"{name} was not uploaded, since {reason}")
    assert name[:4] not in server.client.get("/api/v1/datasets").text


def test_a_dataset_is_previewed_and_deleted_from_the_list(page, server):
    server.upload("team/brief", job_servers.ROWS["default/chats"], "test.jsonl")
    page.get_by_role("link", name="Datasets").click()
    row = page.locator("tr", has_text="team/brief")
    row.get_by_role("link", name="Preview and train").click()
    expect(preview(page)).to_contain_text("11 rows to train on, 1 row held out")
    page.go_back()
    row.get_by_role("button", name="Delete").click()
    press(page, "Delete the dataset")
    expect(row).to_have_count(0)
    assert server.client.get("/api/v1/datasets/team/brief").status_code == 404


def test_a_share_is_held_out_unless_other_rows_are(page):
    page.goto("/#/new")
    for label, choice, has_share in [
        ("Training data", "task:addition", False),
        ("Training data", "default/chats", True),
        ("Held-out data", "default/prompts", False),
        ("Held-out data", "", True),
    ]:
        field(page, label).select_option(choice)
        expect(field(page, "Share to hold out")).to_have_value("0.1" if has_share else "")
        assert ("eval_ratio" in field(page, "Recipe").input_value()) == has_share


def test_a_finished_adapter_is_trained_further(page, server, pairs_job):
    page.goto(f"/#/jobs/{pairs_job['id']}")
    page.get_by_role("link", name="Train it further").click()
    field(page, "Training data").select_option("default/pairs")
    press(page, "Submit")
    job = server.wait(shown_job(page))
    config = server.service.model_folder(server.service.get(job["id"])) / "adapter_config.json"
    assert [*job["bases"]] == [pairs_job["id"]] and json.loads(config.read_text())["r"] == 2


def test_the_scores_shown_are_those_of_the_step_that_was_delivered(page, server):
    best = {"every": 1, "best": "eval_loss", "goal": "max"}
    data = {"train": "default/chats", "eval_ratio": 0.3}
    job = server.finished(job_servers.SFT | {"data": data, "eval": best})["id"]
    lines = metrics_of(server, job)
    assert lines[-1]["best_step"] == 1
    expect(page.locator(f"tr[data-id={job}] .badge")).to_have_text("completed")
    assert_shows(page.locator(f"tr[data-id={job}] .estimate"), lines[0], "eval_loss")
    page.goto(f"/#/jobs/{job}")
    scores = page.get_by_label("Held-out scores")
    assert_shows(scores.locator(".estimate").first, lines[0], "eval_before_loss")
    assert_shows(scores.locator(".estimate").last, lines[0], "eval_loss")
    expect(scores).to_contain_text("that of step 1")
    expect(page.locator(".readout .held-out")).to_have_text(f"held-out {lines[0]['eval_loss']:.4g}")


def test_a_comparison_lists_only_the_settings_that_differ(page, server):
    usual = job_servers.SFT | {"data": {"train": "default/chats", "eval_ratio": 0.3}}
    other = usual | {"optimizer": {"lr": 0.01}, "model": {"name": "tiny", "lora": {}}}
    first, second = (server.finished(recipe, name=HTML)["id"] for recipe in (usual, other))
    page.goto(f"/#/compare?job={first}&job={second}")
    cells = page.get_by_label("Settings that differ").locator("td")
    expect(cells).to_have_text(["optimizer.lr", "0.001", "0.01", "model.lora", "false", "true"])
    expect(page.locator(".legend a")).to_have_text([f"{HTML} ({j[:8]})" for j in (first, second)])
    expect(page.get_by_role("img", name="loss by step").locator("polyline.train")).to_have_count(2)
    expect(page.locator("main .warning")).to_have_count(0)


def test_a_job_that_diverged_shows_its_warnings_once_and_no_score(page, server):
    data = {"train": "default/chats", "eval_ratio": 0.3}
    wild = {"data": data, "optimizer": {"lr": 1e30}, "train": {"steps": 30, "max_skipped": 4}}
    job = server.wait(server.submit(job_servers.SFT | wild)["id"], "failed")
    row = page.locator(f"tr[data-id={job['id']}]")
    expect(row.locator(".badge")).to_have_text("failed")
    expect(row.locator("[data-column='Held-out score']")).to_have_text("\N{EN DASH}")
    row.get_by_role("link").click()
    skipped = re.compile("was not finite.* The log has 3 more like this")
    expect(page.locator("main .warning")).to_have_text([skipped])


def test_axis_labels_differ_however_close_their_values_are(page, server):
    job = server.finished()["id"]
    lines = [{"step": n, "loss": 10.48 + n * 1e-4, "entropy": 2000 + n / 9} for n in (1, 2, 3)]
    write_rows(server.service.folder(server.service.get(job)).run.metrics.path, lines)
    page.goto(f"/#/jobs/{job}")
    for name in ("loss", "entropy"):
        labels = page.get_by_role("img", name=name).locator("text[text-anchor=end]")
        expect(labels.nth(2)).to_be_visible()
        levels = [float(text) for text in labels.all_text_contents()]
        assert levels == sorted({*levels})
        assert levels[0] <= lines[0][name] + 1e-9 and lines[-1][name] - 1e-9 <= levels[-1]


def test_a_half_typed_job_is_kept_until_it_is_given_up(page):
    page.goto("/#/new")
    field(page, "Name").fill("mine")
    editor = field(page, "Recipe")
    editor.fill(text := editor.input_value() + "train: {steps: 7")
    page.get_by_role("link", name="Jobs").click()
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(editor).to_have_value(text)
        expect(field(page, "Name")).to_have_value("mine")
        expect(field(page, "Steps")).to_be_disabled()
    editor.fill(text + "}")
    expect(field(page, "Steps")).to_have_value("7")
    press(page, "Start over")
    expect(field(page, "Steps")).to_have_value("")
    field(page, "Name").fill("private")
    press(page, "Forget key")
    sign_in(page, OTHER_KEY)
    expect(field(page, "Name")).to_have_value("")


def test_tinker_checkpoints_are_chatted_with_downloaded_and_deleted(browser, server, pairs_job):
    adapter = server.service.model_folder(server.service.get(pairs_job["id"]))
    store, run = server.service.for_key("team").checkpoints, f"{'f' * 32}:train:0"
    for number in range(21):
        shutil.copytree(adapter, folder := store.new_folder())
        store.add(run, f"sampler_weights/n{number}", folder, {"base_model": "tiny"}, ttl=3600)
    with (
        signed_in(browser, server, KEY, NARROW) as page,
        signed_in(browser, server, OTHER_KEY) as other,
    ):
        section = page.get_by_label("Tinker checkpoints")
        expect(section.locator("tbody tr")).to_have_count(20)
        assert_fits(page)
        press(page, "Older")
        expect(section.locator("td b")).to_have_text(["sampler_weights/n0"])
        with page.expect_download() as started:
            press(page, "Download")
        with tarfile.open(started.value.path()) as archive:
            weights = archive.extractfile("adapter_model.safetensors").read()
        assert weights == (adapter / "adapter_model.safetensors").read_bytes()
        press(page, "Delete")
        press(page, "Delete the checkpoint")
        expect(section.locator("tbody tr")).to_have_count(20)
        assert len(store.all()) == 20

        section.get_by_role("link", name="Chat with it").first.click()
        field(page, "Longest reply").fill("2")
        page.get_by_role("textbox", name="Message").fill("hi")
        with page.expect_request("**/chat/completions") as sent:
            press(page, "Send")
        expect(page.locator(".message small")).to_contain_text("tokens")
        assert sent.value.post_data_json["model"] == f"tinker://{run}/sampler_weights/n20"
        assert_fits(page)
        expect(other.get_by_label("Tinker checkpoints")).to_be_hidden()
    for checkpoint in store.all():
        store.delete(checkpoint)


def test_a_new_job_outlasts_a_restart_of_the_server(page):
    def go_down():
        page.route(re.compile("/api/|/recipes/"), lambda route: route.abort())

    outage = page.get_by_text("cannot be reached")
    go_down()
    page.get_by_role("link", name="New job").click()
    expect(outage).to_be_visible()
    page.unroute_all()
    field(page, "Training data").select_option("default/chats")
    expect(preview(page)).to_contain_text("The data is ready")
    go_down()
    press(page, "Submit")
    expect(page.locator(".submit .error")).to_be_visible()
    page.unroute_all()
    expect(page.get_by_text("The server is back")).to_be_visible()
    expect(outage.filter(visible=True)).to_have_count(0)
