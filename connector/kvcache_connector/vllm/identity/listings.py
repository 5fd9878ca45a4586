"""Lists a folder in S3, GCS or Azure, with the endpoint and credentials of the Run:ai streamer.

Each store's library comes with the streamer's extra for that store, so it is imported on use.
"""

import os
import queue
import threading
import time
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from kvcache_connector.client.errors import NotCacheable

_TIMEOUT_S = 20
_SLOWEST_UPLOAD_BYTES_PER_S = 1e6
_MULTIPART_PAUSES_S = 3600


class Entry(NamedTuple):
    location: str
    """The endpoint, the bucket and the key."""
    size: int
    version: str
    """This changes with each write. It need not be a hash of the content."""
    visible_by_s: float
    """The latest time at which this version can have replaced the one before."""


def list_folder(url: str, recursive: bool) -> list[Entry]:
    """Raises NotCacheable. Only an S3 listing is ever recursive."""
    scheme, _, path = url.partition("://")
    bucket, _, folder = path.partition("/")
    prefix = f"{folder.rstrip('/')}/" if folder.rstrip("/") else ""
    outcome: queue.SimpleQueue[list[Entry] | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            if scheme == "s3":
                outcome.put(_list_s3(bucket, prefix, recursive))
            else:
                outcome.put({"gs": _list_gcs, "az": _list_azure}[scheme](bucket, prefix))
        except Exception as error:  # noqa: BLE001 - The libraries' errors have no common base.
            outcome.put(error)

    # The libraries' own timeouts bound neither their retries nor their search for credentials.
    threading.Thread(target=ask, name="kvcache-listing", daemon=True).start()
    try:
        found = outcome.get(timeout=_TIMEOUT_S)
    except queue.Empty:
        raise NotCacheable(f"cannot list {url!r}: no answer in {_TIMEOUT_S} seconds") from None
    if isinstance(found, Exception):
        # The error's text can quote a URL that holds a token.
        cause = " ".join(str(found).partition("?")[0].split())
        raise NotCacheable(f"cannot list {url!r}: {cause}") from found
    return found


def _list_s3(bucket: str, prefix: str, recursive: bool) -> list[Entry]:
    import boto3
    import botocore.config

    by_path = os.environ.get("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING") == "0"
    is_unsigned = os.environ.get("RUNAI_STREAMER_S3_UNSIGNED") == "1"
    settings = botocore.config.Config(
        s3={"addressing_style": "path"} if by_path else None,
        signature_version=botocore.UNSIGNED if is_unsigned else None,
    )
    client = boto3.Session().client("s3", config=settings)
    scope = {"Bucket": bucket, "Prefix": prefix} | ({} if recursive else {"Delimiter": "/"})
    entries = []
    for page in client.get_paginator("list_objects_v2").paginate(**scope):
        # A self-hosted store's clock can be far off.
        date = parsedate_to_datetime(page["ResponseMetadata"]["HTTPHeaders"]["date"])
        behind_s = time.time() - date.timestamp()
        for item in page.get("Contents", []):
            # S3 tells when an upload began, and never when it ended.
            began_s = item["LastModified"].timestamp()
            upload_s = item["Size"] / _SLOWEST_UPLOAD_BYTES_PER_S
            upload_s += _MULTIPART_PAUSES_S if "-" in item["ETag"] else 0
            location = f"{client.meta.endpoint_url}/{bucket}/{item['Key']}"
            version = f"{item['ETag']} {began_s}"
            entries.append(Entry(location, item["Size"], version, began_s + behind_s + upload_s))
    return entries


def _list_gcs(bucket: str, prefix: str) -> list[Entry]:
    from runai_model_streamer_gcs.files.files import _create_client

    client = _create_client()
    return [
        Entry(
            f"{client.api_endpoint}/{bucket}/{blob.name}",
            blob.size,
            f"{blob.generation} {blob.crc32c}",
            blob.updated.timestamp(),
        )
        for blob in client.list_blobs(bucket, prefix=prefix, delimiter="/")
    ]


def _list_azure(container: str, prefix: str) -> list[Entry]:
    from runai_model_streamer_azure.files.files import _create_client

    client = _create_client().get_container_client(container)
    # The client's whole URL can hold a token.
    return [
        Entry(
            f"{client.primary_hostname}/{container}/{blob.name}",
            blob.size,
            blob.etag,
            blob.last_modified.timestamp(),
        )
        for blob in client.walk_blobs(name_starts_with=prefix, delimiter="/")
        if not blob.name.endswith("/")
    ]
