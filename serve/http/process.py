# TEMPORARY
from .app import HttpServer  # noqa: F401
