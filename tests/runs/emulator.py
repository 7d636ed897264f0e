"""A Cloud Storage emulator on loopback, with the object generations that checkpoints rely on.

gcp-storage-emulator neither names a download's generation nor refuses a stale write. TensorStore
needs both whenever it reads a manifest back between two writes, which depends on timing.
"""

import os
from contextlib import contextmanager
from http import HTTPStatus
from unittest import mock

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

PORT = 9023
_download, _upload = objects.download, objects._media_upload


def generation(storage, request, name):
    try:
        return storage.get_file_obj(request.params["bucket_name"], name)["generation"]
    except NotFound:
        return "0"


def download(request, response, storage):
    response["x-goog-generation"] = generation(storage, request, request.params["object_id"])
    _download(request, response, storage)


def upload(request, response, storage):
    current = [generation(storage, request, request.query["name"][0])]
    if request.query.get("ifGenerationMatch", current) == current:
        _upload(request, response, storage)
    else:
        _ = request.data  # An unread body would reset the connection.
        response.status = HTTPStatus.PRECONDITION_FAILED


@contextmanager
def serving(bucket):
    """The clients read the environment once, so this needs a process of its own."""
    os.environ |= {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{PORT}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{PORT}",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    }
    with (
        mock.patch.multiple(objects, download=download, _media_upload=upload),
        create_server("127.0.0.1", PORT, in_memory=True, default_bucket=bucket),
    ):
        yield
