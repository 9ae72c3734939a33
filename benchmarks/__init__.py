"""Speed and learning measurements. Run them with `make bench`; docs/performance.md has the method."""
