"""A listener's certificate, read again when its files change."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc
import structlog

from tokenway.errors import ConfigError, printable
from tokenway.transport import read_pem

log = structlog.get_logger()


@dataclass(frozen=True)
class _Material:
    """The files' contents at one moment."""

    cert: bytes
    key: bytes
    client_ca: bytes | None
    http_context: ssl.SSLContext


class ServerTls:
    """A listener's TLS files. With `client_ca`, clients must show a certificate that it signed."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None = None) -> None:
        self.client_ca = client_ca
        self._cert = cert
        self._key = key
        self._files = [path for path in (cert, key, client_ca) if path]
        self._stamp = self._stamp_files()
        self._material = self._load()

    def grpc_credentials(self) -> grpc.ServerCredentials:
        served = self._material

        def configuration(material: _Material) -> grpc.ServerCertificateConfiguration:
            pairs = [(material.key, material.cert)]
            return grpc.ssl_server_certificate_configuration(pairs, material.client_ca)

        def before_handshake() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            current = self._current()
            if current is served:
                return None
            served = current
            return configuration(current)

        return grpc.dynamic_ssl_server_credentials(
            configuration(served),
            before_handshake,  # type: ignore[arg-type]  # None means "unchanged"
            require_client_authentication=self.client_ca is not None,
        )

    def http_context(self) -> ssl.SSLContext:
        def during_handshake(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self._current().http_context

        context = self._material.http_context
        context.sni_callback = during_handshake
        return context

    def _current(self) -> _Material:
        stamp = self._stamp_files()
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                self._material = self._load()
                log.info("certificate reloaded")
            except ConfigError as error:
                # A rotation may have written the certificate and not yet its key.
                log.warning("keeping the previous certificate", cause=str(error))
        return self._material

    def _stamp_files(self) -> object:
        """A value that changes whenever one of the files does."""
        try:
            stats = [path.stat() for path in self._files]
        except OSError:
            return []
        return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]

    def _load(self) -> _Material:
        cert = read_pem(self._cert)
        key = read_pem(self._key)
        client_ca = read_pem(self.client_ca) if self.client_ca else None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._cert, self._key, password=b"")
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            files = ", ".join(map(printable, self._files))
            raise ConfigError(f"{files}: not a certificate with its plain key ({error})") from None
        return _Material(cert, key, client_ca, context)
