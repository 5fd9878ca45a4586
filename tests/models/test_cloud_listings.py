"""The real client libraries of GCS and Azure, against a server that gives fixed listings."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from kvcache_connector.client.errors import NotCacheable
from kvcache_connector.vllm.identity.listings import Entry, list_folder

WRITTEN_S = 1_700_000_000
GCS_OBJECT = {
    "size": "7",
    "generation": "12",
    "crc32c": "AAAA",
    "updated": "2023-11-14T22:13:20.000Z",
}
AZURE_PAGE = """<?xml version="1.0" encoding="utf-8"?>
<EnumerationResults><Prefix>llama/</Prefix><Delimiter>/</Delimiter><Blobs>
  <BlobPrefix><Name>llama/sub/</Name></BlobPrefix>
  <Blob><Name>{name}</Name><Properties>
    <Last-Modified>Tue, 14 Nov 2023 22:13:20 GMT</Last-Modified>
    <Etag>0x8D</Etag><Content-Length>7</Content-Length><BlobType>BlockBlob</BlobType>
  </Properties></Blob>
</Blobs><NextMarker>{marker}</NextMarker></EnumerationResults>"""


class TwoPages(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        if (query.get("prefix"), query.get("delimiter")) != (["llama/"], ["/"]):
            self.send_error(403)
            return
        is_last = "pageToken" in query or "marker" in query
        name, marker = ("llama/b", "") if is_last else ("llama/a", "more")
        if url.path == "/storage/v1/b/models/o":
            page = {"items": [GCS_OBJECT | {"name": name}], "prefixes": ["llama/sub/"]}
            kind, body = "json", json.dumps(page | ({} if is_last else {"nextPageToken": marker}))
        else:
            kind, body = "xml", AZURE_PAGE.format(name=name, marker=marker)
        self.send_response(200)
        self.send_header("Content-Type", f"application/{kind}")
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def address(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), TwoPages) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"127.0.0.1:{server.server_port}"
        azure = f"BlobEndpoint=http://{address}/account;SharedAccessSignature=sig=secret"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://{address}")
        monkeypatch.setenv("RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS", "true")
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        yield address
        server.shutdown()


def test_gcs_gives_each_page_with_generations(address):
    assert list_folder("gs://models/llama", recursive=False) == [
        Entry(f"http://{address}/models/llama/{name}", 7, "12 AAAA", WRITTEN_S) for name in "ab"
    ]


def test_azure_gives_each_page_with_the_account_and_without_the_token(address):
    assert list_folder("az://models/llama/", recursive=False) == [
        Entry(f"{address}/account/models/llama/{name}", 7, "0x8D", WRITTEN_S) for name in "ab"
    ]


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_a_denied_listing_is_refused(address, scheme):
    with pytest.raises(NotCacheable, match=r"cannot list .*(403|Forbidden)"):
        list_folder(f"{scheme}://models/private", recursive=False)
