"""A cluster's own certificate authority, whose key is never stored."""

from pathlib import Path

from ..system.files import write_atomically

AUTHORITY = "authority.pem"
MEMBER = "member.pem"  # a certificate and its key, for clients and hosts alike: all are the owner's
MEMBER_NAME = "vclust"


def issue(directory: Path, cluster: str) -> None:
    from datetime import UTC, datetime, timedelta

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    signer, member = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    now, pem = datetime.now(UTC), serialization.Encoding.PEM

    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    def certify(subject: str, key: ec.EllipticCurvePrivateKey, extra: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=name(cluster),
            subject_name=name(subject),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),  # hosts' clocks differ
            not_valid_after=now + timedelta(days=3660),
        )
        builder = builder.add_extension(x509.BasicConstraints(key is signer, None), True)
        return builder.add_extension(extra, False).sign(signer, hashes.SHA256()).public_bytes(pem)

    identifier = x509.SubjectKeyIdentifier.from_public_key(signer.public_key())
    write_atomically(directory / AUTHORITY, certify(cluster, signer, identifier), durable=False)
    names = x509.SubjectAlternativeName([x509.DNSName(MEMBER_NAME)])
    key = member.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_atomically(directory / MEMBER, certify(MEMBER_NAME, member, names) + key, durable=False)
