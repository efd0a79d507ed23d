"""Open a directory on S3, and repeat requests during an outage."""

import logging
import re
import time
from collections.abc import Callable
from functools import wraps
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from analysis.storage.errors import ResultsError

logger = logging.getLogger(__name__)

_RETRY_TIMEOUT_SECONDS = 600
_INITIAL_RETRY_DELAY_SECONDS = 0.5
_MAX_RETRY_DELAY_SECONDS = 15
# Arrow reports every S3 error as an OSError, with the error's name in the message.
_TRANSIENT_ERROR_PATTERN = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT|NETWORK_CONNECTION"
    r"|UNKNOWN \(HTTP status (408|429|50[0234])\))"
)


def retry_transient_errors[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Return `function`, repeated with exponential backoff while S3 is overloaded or unreachable.

    Arrow's own retries end after 6 s, and longer ones could not be interrupted.
    """

    @wraps(function)
    def call_with_retries(*arguments: Parameters.args, **keyword_arguments: Parameters.kwargs) -> Result:
        deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
        delay_seconds = _INITIAL_RETRY_DELAY_SECONDS
        while True:
            try:
                return function(*arguments, **keyword_arguments)
            except OSError as error:
                if not _TRANSIENT_ERROR_PATTERN.search(str(error)) or time.monotonic() > deadline:
                    raise
                if delay_seconds == _INITIAL_RETRY_DELAY_SECONDS:
                    logger.warning("S3 is unavailable; retrying for up to %d s: %s", _RETRY_TIMEOUT_SECONDS, error)
            time.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RETRY_DELAY_SECONDS)

    return call_with_retries


def is_access_denied(error: OSError) -> bool:
    """Return whether `error` is a response of S3 with the status 403."""
    return "AWS Error ACCESS_DENIED" in str(error)


def parse_s3_uri(location: str) -> str:
    """Return the `bucket/prefix` of `location`.

    Raises:
        ResultsError: `location` contains credentials, or does not name an S3 bucket.
    """
    uri = urlsplit(location)
    if "@" in location.partition("?")[0] and ":" in uri.netloc:
        raise ResultsError(
            "the output URI must not contain credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead"
        )
    if uri.scheme != "s3" or not uri.netloc:
        raise ResultsError(f"output must be a local directory or s3://bucket/prefix, got {location!r}")
    return (uri.netloc + uri.path).rstrip("/")


def open_s3_file_system(location: str) -> fs.FileSystem:
    """Return the file system of the URI `location`, after checking that its prefix can be listed.

    Raises:
        ResultsError: The endpoint is unreachable, the bucket does not exist, or access is denied.
    """
    try:
        return _connect_to_prefix(location)
    except (OSError, pa.ArrowInvalid) as error:
        raise ResultsError(f"cannot open {location}: {error}") from None


@retry_transient_errors
def _connect_to_prefix(location: str) -> fs.FileSystem:
    uri = urlsplit(location)
    try:
        file_system, bucket = fs.FileSystem.from_uri(f"s3://{uri.netloc}?{uri.query}")
        if not file_system.get_file_info(fs.FileSelector(parse_s3_uri(location), allow_not_found=True)):
            _check_bucket_exists(file_system, bucket)
    except OSError as error:
        # Before the first response, the likely cause is a wrong endpoint and not an outage.
        if "NETWORK_CONNECTION" in str(error):
            raise ResultsError(f"cannot open {location}: {error}") from None
        raise
    return file_system


def _check_bucket_exists(file_system: fs.FileSystem, bucket: str) -> None:
    try:
        file_type = file_system.get_file_info(bucket).type
    except OSError as error:
        # A policy that is limited to a prefix denies HeadBucket.
        if is_access_denied(error):
            return
        raise
    if file_type == fs.FileType.NotFound:
        raise OSError(f"the bucket {bucket} does not exist")
