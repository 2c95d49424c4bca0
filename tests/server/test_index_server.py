import io
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import tiny
from fastapi.testclient import TestClient
from indexes import write_export, write_images
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import clip_distill
from clip_distill.server.index_app import MAX_BATCH_SIZE, MAX_BODY_BYTES, create_app

TOKEN = "a-token-for-the-tests"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CHROMIUM_ARGUMENTS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def models(exported_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    return [write_export(exported_run, directory / name, seed) for seed, name in enumerate(["first", "second"])]


def create_index(model, directory):
    rows = [(f"{seed}.png", MARKUP if seed == 0 else f"sku{seed}", MARKUP if seed < 2 else "Acme") for seed in range(5)]
    table = tiny.write_table(
        write_images(directory / "photos", range(6)) / "table.csv", rows, ("image", "sku", "brand")
    )
    clip_distill.index(model, data=table, id_column="sku", out=directory / "index", cache=directory / "cache")
    return directory / "index"


@pytest.fixture
def index(models, tmp_path):
    return create_index(models[0], tmp_path)


@pytest.fixture
def client(index):
    return TestClient(create_app([clip_distill.Searcher(index)], None, None))


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    """The URL and the index of a `serve-index --compare` process that requires `TOKEN`."""
    index = create_index(models[0], tmp_path_factory.mktemp("server"))
    script = "import sys; sys.modules['torch'] = None; from clip_distill.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "serve-index", index, "--port", "0", "--compare", models[1]]
    environment = {**os.environ, "CLIP_DISTILL_TOKEN": TOKEN}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0], index
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=60)[1] == "Stopped.\n"
    assert process.returncode == 0


def test_every_kind_of_search_returns_the_hits_of_the_searcher(client, index, tmp_path):
    def get_expected(query):
        hits = clip_distill.search(index, query, top=2, where={"brand": "Acme"})
        return {
            "hits": [
                {"id": hit.id, "score": pytest.approx(hit.score, abs=1e-4), "metadata": {"brand": "Acme"}}
                for hit in hits
            ]
        }

    parameters, content = {"top": 2, "where": "brand=Acme"}, (tmp_path / "photos" / "3.png").read_bytes()
    assert client.get("/search", params={"q": "a cat", **parameters}).json() == get_expected("a cat")
    assert client.post("/search/image", params=parameters, content=content).json() == get_expected(content)
    batch = {"queries": ["a cat", "red"], "top": 2, "where": {"brand": ["Acme"]}}
    assert client.post("/search/batch", json=batch).json() == {"results": [get_expected("a cat"), get_expected("red")]}
    assert {"/search", "/search/image", "/search/batch", "/health"} <= client.get("/openapi.json").json()[
        "paths"
    ].keys()


def test_invalid_requests_get_a_client_error(client):
    for query in ("", "q=", "q=a&top=0", "q=a&top=1001", "q=a&brand=Acme", "q=a&min_score=nan", f"q={'a' * 5000}"):
        assert client.get(f"/search?{query}").status_code == 422
    for query in ("q=%20", "q=狗", "q=a&where=brand", "q=a&where=color=red", "q=a&compare=true"):
        assert client.get(f"/search?{query}").status_code == 400
    assert client.post("/search/image", content=b"not an image").status_code == 400
    assert client.post("/search/image", files={"file": b"image"}).status_code == 415
    assert client.post("/search/image", content=bytes(MAX_BODY_BYTES + 1)).status_code == 413
    assert client.post("/search/image", content=iter([bytes(MAX_BODY_BYTES), b"0"])).status_code == 413
    assert client.post("/search/batch", json={"queries": ["a"] * (MAX_BATCH_SIZE + 1)}).status_code == 422


def test_only_indexed_content_has_a_thumbnail(client, tmp_path):
    response = client.get("/thumbnail", params={"id": "sku1"})
    assert (response.headers["content-type"], Image.open(io.BytesIO(response.content)).size) == ("image/jpeg", (48, 40))
    unindexed = tmp_path / "photos" / "5.png"
    shutil.copy(unindexed, tmp_path / "photos" / "1.png")
    for entry_id in (str(unindexed), "../photos/5.png", "sku1"):
        assert client.get("/thumbnail", params={"id": entry_id}).status_code == 404


def test_a_file_name_that_is_not_utf_8_is_returned(client, index, tmp_path):
    path = shutil.copy(tmp_path / "photos" / "5.png", tmp_path / "\udcff.png")
    clip_distill.Searcher(index).add([path])
    assert str(path) in [hit["id"] for hit in client.get("/search?q=cat").json()["hits"]]


def test_a_deleted_index_is_unavailable(client, index):
    assert client.get("/health").json() == {"status": "ok"}
    shutil.rmtree(index)
    assert client.get("/health").status_code == client.get("/search?q=cat").status_code == 503


@pytest.mark.parametrize("token", ["", "short"])
def test_another_address_than_loopback_needs_a_token(token, monkeypatch, run_failing_command, tmp_path):
    monkeypatch.setenv("CLIP_DISTILL_TOKEN", token)
    assert "$CLIP_DISTILL_TOKEN" in run_failing_command("serve-index", tmp_path, "--host", "0.0.0.0")


def test_the_server_checks_the_token_and_the_host(server, run_failing_command):
    url, index = server
    with httpx2.Client(base_url=url, trust_env=False, timeout=60) as client:
        for route in ("GET /search?q=a", "GET /thumbnail?id=sku1", "GET /info", "POST /search/image"):
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert client.request(*route.split(), headers=headers).status_code == 401
        assert client.post("/search/batch", json={"queries": ["a"]}).status_code == 401
        hosts = {"localhost:1": 200, "[::1]:1": 200, "example.com": 400, "localhost.example.com": 400}
        assert {host: client.get("/health", headers={"Host": host}).status_code for host in hosts} == hosts
    assert "Cannot listen" in run_failing_command("serve-index", index, "--port", url.rpartition(":")[2])


def test_sixteen_clients_get_no_error_while_the_index_is_re_encoded(server, models):
    (url, index), is_finished = server, threading.Event()
    client = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=60)

    def search_until_finished():
        hit_counts = set()
        while not (hit_counts and is_finished.is_set()):
            hit_counts.add(len(client.get("/search?q=cat").raise_for_status().json()["hits"]))
            is_finished.wait(0.05)
        return hit_counts

    with client, ThreadPoolExecutor(16) as executor:
        futures = [executor.submit(search_until_finished) for _ in range(16)]
        try:
            for model in reversed(models):
                table = index.parent / "photos" / "table.csv"
                assert clip_distill.index(model, data=table, id_column="sku", out=index)["updated"] == 5
        finally:
            is_finished.set()
        assert [future.result() for future in futures] == [{5}] * 16


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_compares_two_models_and_shows_markup_as_text(server, models):
    url, index = server
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS)
        page = browser.new_page(viewport={"width": 360, "height": 700})
        expect.set_options(timeout=60_000)
        page.goto(url)
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_label("Query").fill("a cat")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("5 of 5 results are in both columns")
        for section, model in zip(page.locator("section").all(), models, strict=True):
            expect(section.locator("h2")).to_contain_text(model.name)
            expect(section.locator(".id")).to_have_text([hit.id for hit in clip_distill.search(index, "a cat", model)])
        expect(page.get_by_text(f"brand: {MARKUP}")).to_have_count(4)
        expect(page.locator("main b")).to_have_count(0)
        expect(page.locator("img")).to_have_count(10)
        for image in page.locator("img").all():
            expect(image).to_have_js_property("naturalWidth", 48)
        expect(page.locator("html")).to_have_js_property("scrollWidth", 360)

        page.get_by_label("Query").fill("狗")
        page.keyboard.press("Enter")
        expect(page.locator("section").first).to_contain_text("lacks the characters")
        page.go_back()
        expect(page.locator("li")).to_have_count(10)
