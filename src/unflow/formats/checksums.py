"""CRC-32C, as TensorFlow's files store it."""

from fastcrc.crc32 import iscsi as crc32c

__all__ = ["crc32c", "mask"]


def mask(crc: int) -> int:
    """The stored form of a checksum, which stays useful for data that itself holds checksums."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
