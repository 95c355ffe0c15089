import resource
from contextlib import contextmanager


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: make a write fail once its file has `max_bytes` bytes."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
