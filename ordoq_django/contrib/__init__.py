"""Optional integrations, imported only if the project's settings or code refer to them."""
