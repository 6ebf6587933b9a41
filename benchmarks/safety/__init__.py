"""Shows with real processes that no work is lost. See docs/project-format.md."""
