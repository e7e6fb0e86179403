"""Variable elimination: `ordering`, then `plan`, then `elimination`, for `queries` and `rows`."""
