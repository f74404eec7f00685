from tests.exchange.s3_server import s3, s3_port

__all__ = ["s3", "s3_port"]
