"""All computation and storage. Only the worker imports Qt."""
