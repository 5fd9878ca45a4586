"""What a test can see of a shared folder and of a bucket."""


class SharedFolder:
    SIZE = 32 << 20

    def __init__(self, path):
        self.path, self.url = path, path.as_uri()

    def packs(self):
        """The oldest comes first."""
        packs = self.path.glob(f"kvcache/v2/{'?' * 64}/{'?' * 64}")
        return sorted(packs, key=lambda pack: pack.stat().st_mtime_ns)

    def used_bytes(self):
        return sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())


def s3_client(server):
    """The bucket is named `blocks`."""
    import boto3

    keys = {"aws_access_key_id": server.KEY, "aws_secret_access_key": server.SECRET}
    return boto3.client("s3", endpoint_url=server.endpoint, **keys)
