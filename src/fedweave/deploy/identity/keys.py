"""A party's key, and the certificate that others know it by.

The key is ECDSA on P-256, which gRPC's TLS takes. The certificate is signed by that key alone, and
can sign no other: it is trusted because a roster lists these very bytes.
"""

import datetime
import hashlib
import os
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from fedweave.errors import FedweaveValueError, adopted
from fedweave.files import write_atomically, write_new
from fedweave.names import printable

KEY, CERTIFICATE = "key.pem", "certificate.pem"
TLS_NAME = "party.fedweave.invalid"  # in every certificate, since no host's name is relied on

PathLike = str | os.PathLike[str]

_PEM, _ECDSA = serialization.Encoding.PEM, ec.ECDSA(hashes.SHA256())
_PURPOSE = b"fedweave signature 1\0"  # so that none can pass for a signature of TLS
_NEVER = datetime.datetime(9999, 12, 31, tzinfo=datetime.UTC)  # Revoking is the roster's job.


class Certificate:
    def __init__(self, pem: bytes, where: str = "The certificate") -> None:
        try:
            parsed = x509.load_pem_x509_certificate(pem)
            [name] = parsed.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
            key = parsed.public_key()
            issuing = parsed.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
        except (ValueError, UnsupportedAlgorithm, x509.ExtensionNotFound, x509.InvalidVersion):
            advice = " That is a private key: keep it to yourself." * (b"PRIVATE KEY" in pem)
            raise FedweaveValueError(f"{where} is no party's {CERTIFICATE}.{advice}") from None
        if issuing or not isinstance(key, ec.EllipticCurvePublicKey):
            raise FedweaveValueError(f"{where} was not made by `fedweave identity new`.")
        self.name, self.pem, self._key = _checked(name.value), parsed.public_bytes(_PEM), key

    @classmethod
    def read(cls, path: PathLike) -> "Certificate":
        """From its file, or an identity's folder."""
        file = Path(path, CERTIFICATE) if Path(path).is_dir() else Path(path)
        return cls(_read(file), printable(file))

    @property
    def fingerprint(self) -> str:
        """For people to compare, by some other channel."""
        digits = hashlib.sha256(self.pem).hexdigest()
        return "-".join(digits[start : start + 4] for start in range(0, 32, 4))

    def has_signed(self, signature: bytes, data: bytes) -> bool:
        try:
            self._key.verify(signature, _PURPOSE + data, _ECDSA)
        except InvalidSignature:
            return False
        return True


class Identity:
    """A party's private key, and the certificate by which a roster knows it.

    Args:
        folder: One that `create` or `fedweave identity new` made.

    Attributes:
        name: The party's name.
        certificate: Its public half. People compare its `fingerprint`.

    Raises:
        FedweaveError: If a file is missing or damaged, or the key is not the certificate's.

    Examples:
        >>> made = fw.deploy.Identity.create("north", "keys")
        >>> fw.deploy.Identity("keys").certificate.fingerprint == made.certificate.fingerprint
        True
    """

    def __init__(self, folder: PathLike) -> None:
        self.certificate = Certificate.read(Path(folder, CERTIFICATE))
        self.name, self._pem = self.certificate.name, _read(path := Path(folder, KEY))
        try:
            key = serialization.load_pem_private_key(self._pem, None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise FedweaveValueError(f"{printable(path)} is damaged, or has a password.") from None
        public = self.certificate._key
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != public:
            raise FedweaveValueError(
                f"{printable(path)} is not the key of the certificate beside it."
            )
        self._key = key

    @classmethod
    def create(cls, name: str, folder: PathLike) -> "Identity":
        """Makes a new key, which only its owner's account can read, and its certificate.

        Args:
            name: The party's name: 1 to 64 bytes of printable text.
            folder: Where to write `key.pem` and `certificate.pem`. Only the certificate is for
                other parties.

        Returns:
            The new identity.

        Raises:
            FedweaveError: If either file exists already. A key is never replaced.
        """
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, _checked(name))])
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            x509.CertificateBuilder(
                issuer_name=subject,
                subject_name=subject,
                public_key=key.public_key(),
                serial_number=x509.random_serial_number(),
                not_valid_before=datetime.datetime(2000, 1, 1),  # for clocks that are wrong
                not_valid_after=_NEVER,
            )
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .sign(key, hashes.SHA256())
        )
        pem = key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        key_file, certificate_file = Path(folder, KEY), Path(folder, CERTIFICATE)
        if taken := next(filter(Path.exists, [key_file, certificate_file]), None):
            raise FedweaveValueError(f"{printable(taken)} exists already. Choose another folder.")
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        write_new(key_file, [pem], mode=0o600)
        write_atomically(certificate_file, [certificate.public_bytes(_PEM)])
        return cls(folder)

    def _sign(self, data: bytes) -> bytes:
        return self._key.sign(_PURPOSE + data, _ECDSA)

    def __repr__(self) -> str:
        return f"<Identity {self.name!r}: {self.certificate.fingerprint}>"


def _checked(name: object) -> str:
    plain = isinstance(name, str) and name.isprintable() and name == name.strip()
    if not (plain and 0 < len(str(name).encode()) <= 64):
        raise FedweaveValueError(
            "A party's name must be 1 to 64 bytes of printable text, with no space at either end, "
            f"got {name!r}."
        )
    return str(name)


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1 << 16)
    except OSError as error:
        message = (
            f"Cannot read {printable(path)}: {error.strerror}. `fedweave identity new` makes one."
        )
        raise adopted(error, message, None) from None
