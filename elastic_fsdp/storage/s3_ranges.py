"""A short cut for ranged reads from S3: one presigned URL for each object, and a socket that fills the caller's
memory. Through botocore, each request and each byte take several times the CPU.

It decides nothing. Whatever is not exactly the bytes asked for is left to botocore, which asks again.
"""

import http.client
import os
import ssl
import time
import urllib.request
from collections import deque
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import urlsplit

from botocore.exceptions import BotoCoreError, ClientError
from botocore.httpsession import get_cert_path

_LIFETIME = 900
_RENEWAL = 300
_MAX_IDLE = 5.0
_REST = 300.0


class RangeReader:
    def __init__(self, signer: Any, stall: float) -> None:
        self._signer, self._stall = signer, stall
        self._url = lru_cache(maxsize=4096)(self._sign)
        self._idle: dict[str, deque[tuple[http.client.HTTPConnection, float]]] = {}
        self._proxies = urllib.request.getproxies_environment()
        self._resting: dict[str, float] = {}

    def read_into(self, bucket: str, key: str, start: int, out: memoryview) -> bool:
        """Whether `out` was filled."""
        if time.monotonic() < self._resting.get(bucket, 0.0):
            return False
        try:
            scheme, host, target = self._url(bucket, key, int(time.monotonic() // _RENEWAL))
            if scheme in self._proxies and not urllib.request.proxy_bypass(host):
                self._rest(bucket)
                return False
            connection = self._connect(scheme, host)
        except (BotoCoreError, ClientError, RuntimeError, OSError):
            self._rest(bucket)
            return False
        filled = False
        try:
            connection.request("GET", target, headers={"Range": f"bytes={start}-{start + len(out) - 1}"})
            reply = connection.getresponse()
            filled = reply.status == 206 and reply.length == len(out) and reply.readinto(out) == len(out)
            if reply.status in (301, 307, 400, 401, 403):  # Another region, or a policy against presigned URLs.
                self._rest(bucket)
        except (OSError, http.client.HTTPException):
            pass
        finally:
            if filled:
                self._idle[host].append((connection, time.monotonic()))
            else:
                connection.close()
        return filled

    def _rest(self, bucket: str) -> None:
        self._resting[bucket] = time.monotonic() + _REST

    def _sign(self, bucket: str, key: str, period: int) -> tuple[str, str, str]:
        url = urlsplit(self._signer.generate_presigned_url("get_object", {"Bucket": bucket, "Key": key}, _LIFETIME))
        return url.scheme, url.netloc, f"{url.path}?{url.query}"

    def _connect(self, scheme: str, host: str) -> http.client.HTTPConnection:
        idle = self._idle.setdefault(host, deque())
        try:
            while True:
                connection, since = idle.pop()
                if time.monotonic() - since < _MAX_IDLE:
                    return connection
                connection.close()
        except IndexError:
            pass
        if scheme == "https":
            connection = http.client.HTTPSConnection(host, timeout=self._stall, context=self._trust)
        else:
            connection = http.client.HTTPConnection(host, timeout=self._stall)
        connection.connect()
        return connection

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or get_cert_path(True))
